/* The collectives that take a config. */
#include "check.h"

/* The input of a rank starts at its number times WHOLE, so the greatest is that of the last rank. */
enum { GREATEST = (RANKS - 1) * WHOLE };

static void each_collective(ncclComm_t comm, int me, int* in, int* out, const ncclCollConfig_t* config) {
#define EXPECT(call, fact) fill(out, WHOLE, -WHOLE), OK(call), CHECK(fact)
    EXPECT(ncclAllReduceConfig(in, out, WHOLE, ncclInt, ncclMax, comm, stream, config), holds(out, WHOLE, GREATEST));
    EXPECT(ncclReduceConfig(in, out, PART, ncclInt, ncclMax, 1, comm, stream, config),
           holds(out, PART, me == 1 ? GREATEST : -WHOLE));
    EXPECT(ncclReduceScatterConfig(in, out, PART, ncclInt, ncclMin, comm, stream, config), holds(out, PART, me * PART));
    EXPECT(ncclAllGatherConfig(in, out, PART, ncclInt, comm, stream, config), holds(out + PART, PART, WHOLE));
    EXPECT(ncclAlltoAllConfig(in, out, PART, ncclInt, comm, stream, config), holds(out + PART, PART, WHOLE + me * PART));
    EXPECT(ncclBroadcastConfig(in, out, PART, ncclInt, 2, comm, stream, config), holds(out, PART, GREATEST));
    EXPECT(ncclGatherConfig(in, out, PART, ncclInt, 2, comm, stream, config), holds(out, PART, me == 2 ? 0 : -WHOLE));
    EXPECT(ncclScatterConfig(in, out, PART, ncclInt, 0, comm, stream, config), holds(out, PART, me * PART));
}

void call_configs(ncclComm_t comm, int me) {
    int *in = series(WHOLE, me * WHOLE), *out = series(WHOLE, 0);
    const ncclCollConfig_t plain = NCCL_COLLCONFIG_INITIALIZER;
    ncclCollConfig_t config = plain;
    ncclConfigExt_t foreign = {NULL, {77, 1}, {5}};
    each_collective(comm, me, in, out, NULL);
    config.algSelection = "ring", config.maxCTAs = 2, config.CTAPolicy = NCCL_CTA_POLICY_ZERO, config.ext = &foreign;
    each_collective(comm, me, in, out, &config);
    config.algSelection = "collnet", config.forceAlgSelection = 0;
    each_collective(comm, me, in, out, &config);

#define TRY(changes) (config = plain, changes, ncclAllReduceConfig(in, out, 9, ncclInt, ncclMax, comm, stream, &config))
    REFUSED(TRY(config.magic = 0), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    REFUSED(TRY(config.forceAlgSelection = 2), ncclInvalidArgument, "0 or 1");
    REFUSED(TRY(config.CTAPolicy = 4), ncclInvalidArgument, "CTAPolicy");
    REFUSED(TRY(config.algSelection = "rung"), ncclInvalidArgument, "RUNG");
    REFUSED(TRY(config.algSelection = "pat"), ncclInvalidArgument, "leaves no algorithm");
    /* The struct of release 2.31 ends before the event. */
    OK(TRY((config.size = 64, config.launchCompletionEvent = (cudaEvent_t)1)));
    if (can_hold()) {
        cudaEvent_t event = new_event();
        hold(1), OK(TRY(config.launchCompletionEvent = event)), CHECK(is_pending(event));
        hold(0), finish(stream), CHECK(!is_pending(event));
    } else if (me == 0) {
        puts("libnccl: launchCompletionEvent is skipped, because it needs a real GPU");
    }

    /* Ranks that select different algorithms are told so, which shows that the selection has an effect. */
    ncclComm_t child;
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    config = plain, config.algSelection = me ? "ring" : "tree";
    ncclResult_t state = ncclAllReduceConfig(in, out, 9, ncclInt, ncclMax, child, stream, &config);
    while (state == ncclSuccess) state = settle(child);
    CHECK(state == ncclInvalidUsage && strstr(ncclGetLastError(child), "tree"));
    OK(ncclCommAbort(child)), finish(stream);
    OK(ncclMemFree(in)), OK(ncclMemFree(out));
}
