/* Calls every export on the host backend. Ranks are processes for the calls, and one thread's for groups. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(fact) ((fact) ? (void)0 : fail(__LINE__, #fact))
#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define EACH(i, n) for (int i = 0; i < (int)(n); i++)
enum { RANKS = 3, PART = 40000, WHOLE = RANKS * PART };

static void fail(int line, const char* fact) {
    fprintf(stderr, "line %d: %s\nlast error: %s\n", line, fact, ncclGetLastError(NULL));
    exit(1);
}

static float value(int rank, int index) { return (rank + 1) * (index % 97 + 1); }
static float sum(int index) { return 6 * value(0, index); }

static ncclResult_t settle(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress) OK(ncclCommGetAsyncError(comm, &state)), usleep(1000);
    return state;
}

static void check_place(ncclComm_t comm, int rank, int ranks) {
    int found[3], one = 1;
    OK(ncclCommUserRank(comm, found)), OK(ncclCommCount(comm, found + 1)), OK(ncclCommCuDevice(comm, found + 2));
    OK(ncclAllReduce(&one, &one, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(found[0] == rank && found[1] == ranks && found[2] == 0 && one == ranks);
}

static void collectives(ncclComm_t comm, int me, float* in, float* out) {
#define EXPECT(call, n, expected)                \
    EACH(i, WHOLE) in[i] = value(me, i), out[i] = -1; \
    OK(call);                                    \
    EACH(i, WHOLE) CHECK(out[i] == (i < (n) ? (expected) : -1))
    EXPECT(ncclAllReduce(in, out, PART, ncclFloat, ncclSum, comm, NULL), PART, sum(i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclProd, comm, NULL), 5, value(0, i) * value(1, i) * value(2, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclMax, comm, NULL), 5, value(2, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclMin, comm, NULL), 5, value(0, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclAvg, comm, NULL), 5, value(1, i));
    EXPECT(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL), 0, 0);
    EXPECT(ncclReduce(in, me == 1 ? out : NULL, PART, ncclFloat, ncclSum, 1, comm, NULL), me == 1 ? PART : 0, sum(i));
    EXPECT(ncclReduceScatter(in, out, PART, ncclFloat, ncclSum, comm, NULL), PART, sum(me * PART + i));
    EXPECT(ncclAllGather(in, out, PART, ncclFloat, comm, NULL), WHOLE, value(i / PART, i % PART));
    EXPECT(ncclAlltoAll(in, out, PART, ncclFloat, comm, NULL), WHOLE, value(i / PART, me * PART + i % PART));
    EXPECT(ncclBroadcast(me == 2 ? in : NULL, out, PART, ncclFloat, 2, comm, NULL), PART, value(2, i));
    EXPECT(ncclGather(in, me ? NULL : out, PART, ncclFloat, 0, comm, NULL), me ? 0 : WHOLE, value(i / PART, i % PART));
    EXPECT(ncclScatter(me == 1 ? in : NULL, out, PART, ncclFloat, 1, comm, NULL), PART, value(1, me * PART + i));
    int next = (me + 1) % RANKS, previous = (me + 2) % RANKS;
    EXPECT(ncclGroupStart() || ncclSend(in, PART, ncclFloat, next, comm, NULL) ||
               ncclRecv(out, PART, ncclFloat, previous, comm, NULL) || ncclGroupEnd(),
           PART, value(previous, i));

    float factor = me;
    EACH(residence, 2) {
        ncclRedOp_t op;
        OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, residence, comm));
        EXPECT(ncclAllReduce(in, out, PART, ncclFloat, op, comm, NULL), PART, 8 * value(0, i));
        REFUSED(ncclAllReduce(in, out, 1, ncclInt, op, comm, NULL), ncclInvalidArgument, "the factor is f32");
        OK(ncclRedOpDestroy(op, comm));
        REFUSED(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "not an operator");
    }
    OK(ncclBcast(in, PART, ncclFloat, 1, comm, NULL));
    EACH(i, PART) CHECK(in[i] == value(1, i));
}

/* Each type's bits for the number 1, and for the sum of three of those. */
static void types(ncclComm_t comm) {
    const unsigned long long bits[ncclNumTypes][2] = {
        {1, 3}, {1, 3}, {1, 3}, {1, 3}, {1, 3}, {1, 3}, {0x3c00, 0x4200}, {0x3f800000, 0x40400000},
        {0x3ffull << 52, 0x4008ull << 48}, {0x3f80, 0x4040}, {0x38, 0x44}, {0x3c, 0x42}};
    const int sizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    EACH(type, ncclNumTypes) {
        unsigned long long out = ~0ull;
        OK(ncclAllReduce(bits[type], &out, 1, type, ncclSum, comm, NULL));
        CHECK(out == (bits[type][1] | (sizes[type] == 8 ? 0 : ~0ull << 8 * sizes[type])));
    }
}

static void rank_main(ncclUniqueId* ids, int me) {
    ncclComm_t comm, child, background;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    OK(ncclCommInitRank(&comm, RANKS, ids[0], me));
    check_place(comm, me, RANKS);
    static float plain[2 * WHOLE];
    collectives(comm, me, plain, plain + WHOLE);
    types(comm);

    void *in, *out, *handle;
    ncclWindow_t window;
    OK(ncclMemAlloc(&in, 4 * WHOLE)), OK(ncclMemAlloc(&out, 4 * WHOLE));
    OK(ncclCommRegister(comm, in, 4 * WHOLE, &handle));
    OK(ncclCommWindowRegister(comm, out, 4 * WHOLE, &window, NCCL_WIN_COLL_SYMMETRIC));
    collectives(comm, me, in, out);
    REFUSED(ncclCommDeregister(comm, window), ncclInvalidArgument, "ncclCommWindowDeregister");
    REFUSED(ncclCommWindowDeregister(comm, handle), ncclInvalidArgument, "use ncclCommDeregister");
    OK(ncclCommDeregister(comm, handle)), OK(ncclCommWindowDeregister(comm, window));
    REFUSED(ncclCommDeregister(comm, handle), ncclInvalidArgument, "not registered");
    OK(ncclMemFree(in));
    REFUSED(ncclMemFree(in), ncclInvalidArgument, "was freed");

    OK(ncclCommSplit(comm, me == 1 ? NCCL_SPLIT_NOCOLOR : 7, -me, &child, NULL));
    CHECK((child == NULL) == (me == 1));
    if (child) check_place(child, me == 0, 2), OK(ncclCommAbort(child));

    config.blocking = 0;
    CHECK(ncclCommInitRankScalable(&background, RANKS, me, 2, ids + 1, &config) == ncclInProgress);
    OK(settle(background));
    CHECK(ncclCommSplit(background, 0, 0, &child, NULL) == ncclInProgress);
    OK(settle(background)), OK(settle(child));
    check_place(child, me, RANKS);
    CHECK(ncclCommFinalize(background) == ncclInProgress);
    OK(settle(background));
    REFUSED(ncclBcast(plain, 1, ncclFloat, 0, background, NULL), ncclInvalidArgument, "finalised");
    OK(ncclCommDestroy(background));

    /* Rank 0 dies. The others are told who it was, go on without it, and exit with a window alive. */
    OK(ncclCommWindowRegister(comm, out, 4 * WHOLE, &window, NCCL_WIN_DEFAULT));
    EACH(peer, RANKS) if (peer && !me) OK(ncclRecv(plain, 1, ncclFloat, peer, child, NULL));
    if (me == 0) raise(SIGKILL);
    OK(ncclSend(plain, 1, ncclFloat, 0, child, NULL));
    REFUSED(ncclAllReduce(plain, plain, 9, ncclFloat, ncclMin, comm, NULL), ncclRemoteError, "rank 0 (host");
    CHECK(settle(comm) == ncclRemoteError && strstr(ncclGetLastError(comm), "the last calls of rank"));
    int lost = 0;
    OK(ncclCommShrink(comm, &lost, 1, &child, NULL, NCCL_SHRINK_ABORT));
    check_place(child, me - 1, 2);
    exit(0);
}

static void processes(void) {
    /* The children start before this process has any thread, and then get the ids. */
    ncclUniqueId ids[3];
    pid_t pids[RANKS];
    int ends[2], status;
    CHECK(pipe(ends) == 0);
    EACH(rank, RANKS) if ((pids[rank] = fork()) == 0) {
        close(ends[1]);
        CHECK(read(ends[0], ids, sizeof ids) == sizeof ids);
        rank_main(ids, rank);
    }
    EACH(i, 3) OK(ncclGetUniqueId(ids + i));
    EACH(rank, RANKS) CHECK(write(ends[1], ids, sizeof ids) == sizeof ids);
    EACH(rank, RANKS) CHECK(waitpid(pids[rank], &status, 0) == pids[rank] && status == (rank ? 0 : SIGKILL));
}

static void groups(ncclComm_t* comms) {
    int data[2] = {1, 2};
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
#define BOTH() EACH(i, 2) OK(ncclAllReduce(data + i, data + i, 1, ncclInt, ncclSum, comms[i], NULL))
    OK(ncclGroupStart());
    BOTH();
    OK(ncclGroupSimulateEnd(&info));
    CHECK(info.estimatedTime > 0 && data[0] == 1);

    OK(ncclGroupStart());
    BOTH();
    REFUSED(ncclSend(data, 1, ncclNumTypes, 0, comms[0], NULL), ncclInvalidArgument, "12 is not a data type");
    CHECK(ncclGroupEnd() == ncclInvalidArgument && data[0] == 1);

    OK(ncclGroupStart()), OK(ncclGroupStart());
    BOTH();
    CHECK(ncclGroupEnd() == ncclSuccess && data[0] == 1);
    CHECK(ncclGroupEnd() == ncclSuccess && data[0] == 3 && data[1] == 3);
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
}

static void one_thread(void) {
    ncclComm_t comms[2], children[2];
    ncclUniqueId id;
    int data = 0, version;
    CHECK(ncclGetVersion(&version) == ncclSuccess && version == NCCL_VERSION_CODE);
    CHECK(strstr(ncclGetErrorString(ncclInvalidUsage), "usage") && ncclGetErrorString(99));

    OK(ncclCommInitAll(comms, 2, NULL));
    groups(comms);
    OK(ncclGroupStart());
    EACH(i, 2) OK(ncclCommSplit(comms[i], 0, i, children + i, NULL));
    OK(ncclGroupEnd());
    groups(children);
    EACH(i, 2) OK(ncclCommFinalize(children[i])), OK(ncclCommDestroy(children[i]));

    REFUSED(ncclBcast(&data, 1, ncclInt, 2, comms[0], NULL), ncclInvalidArgument, "rank 2, is out of range");
    REFUSED(ncclSend(&data, 1, ncclInt, -1, comms[0], NULL), ncclInvalidArgument, "-1 is not a rank");
    REFUSED(ncclAllGather(&data, &data, -1, ncclInt, comms[0], NULL), ncclInvalidArgument, "cannot have");
    REFUSED(ncclBcast(&data, 1, ncclInt, 0, NULL, NULL), ncclInvalidArgument, "is null");
    REFUSED(ncclCommCount(children[0], &data), ncclInvalidArgument, "was destroyed");
    REFUSED(ncclCommDestroy(children[0]), ncclInvalidArgument, "was destroyed");
    REFUSED(ncclCommCount(comms[0], NULL), ncclInvalidArgument, "count is null");

    struct team { int size, rank, stride; } (*world)(ncclComm_t) = dlsym(RTLD_DEFAULT, "ncclTeamWorld");
    CHECK(world(comms[1]).size == 2 && world(comms[1]).rank == 1 && world(children[0]).size == 0);
    const char* refusing[] = {"ncclDevCommCreate", "ncclDevCommDestroy", "pncclCommQueryProperties", "ncclCommGrow"};
    EACH(i, 4) {
        ncclResult_t (*function)(ncclComm_t, void*, void*) = dlsym(RTLD_DEFAULT, refusing[i]);
        REFUSED(function(comms[0], NULL, NULL), ncclInvalidUsage, "unsupported");
    }

    /* An abort is this rank's own business until a peer needs it. A revoked communicator only refuses calls. */
    OK(ncclCommAbort(comms[1])), usleep(100000), OK(settle(comms[0]));
    OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT)), OK(settle(comms[0]));
    REFUSED(ncclBcast(&data, 1, ncclInt, 0, comms[0], NULL), ncclRemoteError, "aborted");
    OK(ncclCommDestroy(comms[0]));

    /* A struct from an older release, with rubbish behind it, and one from a newer. */
    struct { ncclConfig_t config; int more[9]; } old = {NCCL_CONFIG_INITIALIZER, {0}}, new = old;
    old.config.size = 24, old.config.maxCTAs = -5, old.config.netName = (char*)1;
    new.config.size = sizeof new, new.config.maxCTAs = 4;
    OK(ncclGetUniqueId(&id)), OK(ncclGroupStart());
    EACH(i, 2) OK(ncclCommInitRankConfig(comms + i, 2, id, i, &old.config));
    OK(ncclGroupEnd());
    groups(comms);
    OK(ncclGetUniqueId(&id)), OK(ncclCommInitRankConfig(comms, 1, id, 0, &new.config));
    check_place(comms[0], 0, 1);
    new.config.maxCTAs = -5;
    REFUSED(ncclCommInitRankConfig(comms, 1, id, 0, &new.config), ncclInvalidArgument, "not -5");
    new.config.magic = 0;
    REFUSED(ncclCommInitRankConfig(comms, 1, id, 0, &new.config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
    CHECK(comms[0] == NULL);

    /* A rank whose peer never comes can be aborted while it waits. */
    old.config.blocking = 0;
    ncclResult_t state;
    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(comms, 2, id, 0, &old.config) == ncclInProgress);
    CHECK(ncclCommGetAsyncError(comms[0], &state) == ncclSuccess && state == ncclInProgress);
    OK(ncclCommAbort(comms[0]));

    setenv("NCCL_SOCKET_IFNAME", "=absent0", 1);
    REFUSED(ncclGetUniqueId(&id), ncclInvalidArgument, "=absent0 matches none of");
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
}

/* PyTorch leaves the id where anyone can read it, so it must not be enough to join. */
static void stranger(void) {
    ncclUniqueId id;
    ncclComm_t comm;
    OK(ncclGetUniqueId(&id));
    char* ours = strdup(getenv("WEFTLINE_TOKEN"));
    setenv("WEFTLINE_TOKEN", "theirs", 1);
    REFUSED(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "WEFTLINE_TOKEN");
    setenv("WEFTLINE_TOKEN", ours, 1), free(ours);
    OK(ncclCommInitRank(&comm, 1, id, 0)), OK(ncclCommDestroy(comm));
}

int main(void) {
    setenv("WEFTLINE_BACKEND", "host", 1), setenv("WEFTLINE_TIMEOUT", "60", 1), setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    processes();
    one_thread();
    stranger();
    puts("libnccl: every check passed");
}
