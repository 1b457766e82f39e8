/* Puts, signals and waits between processes. */
#include "check.h"

static void await(ncclComm_t comm, int count, int peer, int index, int context) {
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = peer, .sigIdx = index, .ctx = context}, comm, stream));
}

/* A child with several signals from the start, which are counted apart and need no window. */
static void several_signals(ncclComm_t parent, int me) {
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.numRmaCtx = 2, config.numRmaSig = 3, config.rmaEagerInit = 1;
    OK(ncclCommSplit(parent, 0, 0, &comm, &config));
    REFUSED(ncclSignal(0, 3, 0, 0, comm, stream), ncclInvalidArgument, "numRmaSig is 3");
    REFUSED(ncclSignal(0, 0, 2, 0, comm, stream), ncclInvalidArgument, "numRmaCtx is 2");
    if (me == 0) EACH(i, 300) OK(ncclSignal(1, 1, 0, 0, comm, stream));
    if (me == 1) await(comm, 300, 0, 1, 0);

    /* Rank 0 sends every signal but one, and only later the put that has that one. */
    int* data = series(PART, me);
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, data, PART * sizeof(int), &window, NCCL_WIN_DEFAULT));
    if (me == 0) {
        EACH(i, 6) if (i != 4) OK(ncclSignal(1, i % 3, i / 3, 0, comm, stream));
        finish(stream), usleep(100000);
        OK(ncclPutSignal(data, PART, ncclInt, 1, window, 0, 1, 1, 0, comm, stream));
    }
    if (me == 1) await(comm, 1, 0, 1, 1), CHECK(holds(data, PART, 0));
    check_place(comm, me, RANKS);
    OK(ncclCommDestroy(comm)), OK(ncclMemFree(data));
}

void one_sided(ncclComm_t comm, int me) {
    enum { BYTES = PART * sizeof(int) };
    int next = (me + 1) % RANKS, previous = (me + 2) % RANKS;
    int *source = series(WHOLE, me * WHOLE), *target = series(WHOLE, -WHOLE), *sum = series(1, 1);
    ncclWindow_t sources, targets, empty;
    /* A rank is late, and has nothing in one window. The others' first puts wait for it. */
    if (me == 1) usleep(100000);
    OK(ncclCommWindowRegister(comm, source, me == 1 ? 0 : BYTES, &empty, NCCL_WIN_DEFAULT));
    OK(ncclCommWindowRegister(comm, source, RANKS * BYTES, &sources, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowRegister(comm, target, RANKS * BYTES, &targets, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowDeregister(comm, empty));

    OK(ncclPutSignal(source, PART, ncclInt, next, targets, BYTES, 0, 0, 0, comm, stream));
    await(comm, 1, previous, 0, 0);
    CHECK(holds(target, PART, -WHOLE) && holds(target + PART, PART, previous * WHOLE));
    check_place(comm, me, RANKS);

    /* An all-to-all of puts in one group, with a collective. Each rank waits for all, itself included. */
    ncclWaitSignalDesc_t all[RANKS];
    OK(ncclGroupStart());
    OK(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, comm, stream));
    EACH(peer, RANKS) {
        OK(ncclPutSignal(source + peer * PART, PART, ncclInt, peer, targets, me * BYTES, 0, 0, 0, comm, stream));
        OK(ncclPutSignal(NULL, 0, ncclInt, peer, sources, 0, 0, 0, 0, comm, stream));
        OK(ncclSignal(peer, 0, 0, 0, comm, stream));
        all[peer] = (ncclWaitSignalDesc_t){.opCnt = 3, .peer = peer};
    }
    OK(ncclWaitSignal(RANKS, all, comm, stream)), OK(ncclGroupEnd());
    EACH(peer, RANKS) CHECK(holds(target + peer * PART, PART, peer * WHOLE + me * PART));
    CHECK(holds(sum, 1, RANKS));

    /* Nothing of a group is issued if a put of it does not fit. */
    OK(ncclGroupStart());
    OK(ncclPutSignal(source, PART, ncclInt, next, targets, 0, 0, 0, 0, comm, stream));
    OK(ncclPutSignal(source, 2, ncclInt, next, targets, RANKS * BYTES - 4, 0, 0, 0, comm, stream));
    REFUSED(ncclGroupEnd(), ncclInvalidArgument, "do not fit");
    REFUSED(ncclPutSignal(source, 1, ncclInt, next, NULL, 0, 0, 0, 0, comm, stream), ncclInvalidArgument, "null");
    REFUSED(ncclSignal(next, 0, 0, 1, comm, stream), ncclInvalidArgument, "flags");
    REFUSED(ncclSignal(next, 1, 0, 0, comm, stream), ncclInvalidArgument, "numRmaSig is 1");
    REFUSED(ncclSignal(RANKS, 0, 0, 0, comm, stream), ncclInvalidArgument, "out of range");
    all[1].opCnt = 0;
    REFUSED(ncclWaitSignal(RANKS, all, comm, stream), ncclInvalidArgument, "opCnt");
    REFUSED(ncclWaitSignal(1, NULL, comm, stream), ncclInvalidArgument, "null");
    check_place(comm, me, RANKS);
    CHECK(holds(target, PART, me * PART));

    /* A signal that the target is free, a put and their waits, again and again. On a GPU they are a graph. */
    void* graph = NULL;
    check_place(comm, me, RANKS);
    EACH(round, 4) {
        fill(source, PART, round * RANKS + me);
        if (!graph) {
            if (on_gpu) begin_graph();
            OK(ncclSignal(previous, 0, 0, 0, comm, stream)), await(comm, 1, next, 0, 0);
            OK(ncclPutSignal(source, PART, ncclInt, next, targets, 0, 0, 0, 0, comm, stream));
            await(comm, 1, previous, 0, 0);
            if (on_gpu) graph = end_graph();
        }
        if (graph) replay(graph);
        CHECK(holds(target, PART, round * RANKS + previous));
    }

    /* Signals outlive the windows. */
    OK(ncclCommWindowDeregister(comm, me ? sources : targets)), OK(ncclCommWindowDeregister(comm, me ? targets : sources));
    OK(ncclSignal(next, 0, 0, 0, comm, stream)), await(comm, 1, previous, 0, 0), finish(stream);
    OK(ncclMemFree(source)), OK(ncclMemFree(target)), OK(ncclMemFree(sum));
    several_signals(comm, me);
}
