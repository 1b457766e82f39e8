/* Ranks that are forked processes, from their ids to the death of one. It needs the host backend. */
#include <signal.h>
#include <sys/wait.h>

#include "check.h"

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

    /* One rank's bad variable fails the split on all, and harms the parent on none, with or without a colour. */
    if (me == 2) setenv("NCCL_ALGO", "Rnig", 1);
    REFUSED(ncclCommSplit(comm, me == 1 ? NCCL_SPLIT_NOCOLOR : 7, 0, &child, NULL), ncclInvalidUsage, "NCCL_ALGO");
    if (me == 2) unsetenv("NCCL_ALGO");
    check_place(comm, me, RANKS);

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

void processes(void) {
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
