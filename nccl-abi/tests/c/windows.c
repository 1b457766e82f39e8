/* Windows: the addresses in them, the teams, and what one thread can do with several ranks' windows. */
#include "check.h"

/* This many numbers are enough to be bound to multicast. */
enum { BINDABLE = 1 << 20 };

void addresses(ncclComm_t comm, int me) {
    /* Each rank has another size. */
    int count = PART * (me + 2), *own = series(count, me * WHOLE);
    ncclWindow_t window;
    void *found, *again;
    OK(ncclCommWindowRegister(comm, own, count * sizeof(int), &window, NCCL_WIN_DEFAULT));
    OK(ncclWinGetUserPtr(comm, window, &found)), CHECK(found == own);

    ncclTeam_t team = ncclTeamLsa(comm), rail = ncclTeamRail(comm), world = ncclTeamWorld(comm);
    CHECK(team.nRanks == (getenv("WEFTLINE_DISABLE") ? 1 : RANKS) && team.nRanks * rail.nRanks == RANKS);
    CHECK(rail.stride == team.nRanks && rail.rank * rail.stride + team.rank == me);
    EACH(peer, RANKS) {
        int member = ncclTeamRankToLsa(comm, world, peer), size = PART * (peer + 2) * sizeof(int);
        OK(ncclGetPeerDevicePointer(window, size - 8, peer, &found));
        if (member < 0 || member >= team.nRanks) {
            CHECK(found == NULL);
            REFUSED(ncclGetLsaDevicePointer(window, 0, member, &again), ncclInvalidArgument, "lsaRank");
            continue;
        }
        CHECK(holds(found, 2, peer * WHOLE + size / sizeof(int) - 2) && ncclTeamRankToWorld(comm, team, member) == peer);
        OK(ncclGetLsaDevicePointer(window, size - 8, member, &again)), CHECK(again == found);
        REFUSED(ncclGetPeerDevicePointer(window, size, peer, &found), ncclInvalidArgument, "outside");
    }
    REFUSED(ncclGetPeerDevicePointer(window, 0, RANKS, &found), ncclInvalidArgument, "out of range");
    found = own, OK(ncclGetLsaMultimemDevicePointer(window, 0, &found)), CHECK(found == NULL);

    check_place(comm, me, RANKS);
    OK(ncclCommWindowDeregister(comm, window)), OK(ncclMemFree(own));
    REFUSED(ncclGetPeerDevicePointer(window, 0, 0, &found), ncclInvalidArgument, "was deregistered");
    REFUSED(ncclWinGetUserPtr(comm, window, &found), ncclInvalidArgument, "not registered");

    /* A symmetric window has a multicast address where the test is told that the machine has multicast. */
    own = series(BINDABLE, 0);
    OK(ncclCommWindowRegister(comm, own, BINDABLE * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclGetLsaMultimemDevicePointer(window, 0, &found)), OK(ncclGetLsaMultimemDevicePointer(window, 64, &again));
    CHECK(found ? again == (char*)found + 64 : !again && !getenv("HAS_MULTICAST"));
    OK(ncclCommWindowDeregister(comm, window)), OK(ncclMemFree(own));
}

/* With multicast, the ranks bind each window together. One rank's second window must not wait for its first. */
void grouped_windows(void) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2][2];
    int devices[2] = {0, getenv("HAS_MULTICAST") != NULL};
    void *data[2][2], *found;
    OK(ncclCommInitAll(comms, 2, devices)), OK(ncclGroupStart());
    EACH(rank, 2) EACH(i, 2) {
        device = devices[rank], open_device(), data[rank][i] = series(BINDABLE, 0);
        OK(ncclCommWindowRegister(comms[rank], data[rank][i], BINDABLE * sizeof(int), &windows[rank][i], NCCL_WIN_COLL_SYMMETRIC));
    }
    OK(ncclGroupEnd());
    EACH(rank, 2) EACH(i, 2) {
        OK(ncclGetLsaMultimemDevicePointer(windows[rank][i], 0, &found)), CHECK(!found == !devices[1]);
        OK(ncclCommWindowDeregister(comms[rank], windows[rank][i]));
    }
    EACH(rank, 2) OK(ncclCommDestroy(comms[rank]));
    device = 0, open_device();
}

void windows_of_one_thread(void) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2], private[2], lone;
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    int *data[2] = {series(2 * PART, 0), series(2 * PART, WHOLE)}, devices[2] = {0, 0};
    OK(ncclCommInitAll(comms, 2, devices));
    REFUSED(ncclSignal(1, 0, 0, 0, comms[0], streams[0]), ncclInvalidUsage, "register a window first");

    /* Registering needs no group, since it waits for no other rank. */
    EACH(i, 2) OK(ncclCommWindowRegister(comms[i], data[i], 2 * PART * sizeof(int), windows + i, NCCL_WIN_COLL_SYMMETRIC));

    /* Rank 0 waits first, and then passes on what it has got. */
    ncclWaitSignalDesc_t from[2] = {{1, 0, 0, 0}, {1, 1, 0, 0}};
    OK(ncclGroupStart());
    OK(ncclWaitSignal(1, from + 1, comms[0], streams[0]));
    OK(ncclPutSignal(data[0], PART, ncclInt, 1, windows[0], 0, 0, 0, 0, comms[0], streams[0]));
    OK(ncclPutSignal(data[1] + PART, PART, ncclInt, 0, windows[1], 0, 0, 0, 0, comms[1], streams[1]));
    OK(ncclWaitSignal(1, from, comms[1], streams[1]));
    OK(ncclGroupEnd());
    EACH(i, 2) finish(streams[i]), CHECK(holds(data[i], PART, WHOLE + PART));

    /* Memory that cannot be shared makes a window too, but a peer is told why it cannot reach that. */
    if (!on_gpu) {
        static int plain[2][PART];
        void* found;
        OK(ncclGroupStart());
        EACH(i, 2) OK(ncclCommWindowRegister(comms[i], plain[i], sizeof plain[i], private + i, NCCL_WIN_DEFAULT));
        OK(ncclGroupEnd());
        CHECK(ncclPutSignal(data[0], 1, ncclInt, 1, private[0], 0, 0, 0, 0, comms[0], NULL) == ncclInvalidUsage);
        REFUSED(ncclGetPeerDevicePointer(private[0], 0, 1, &found), ncclInvalidUsage, "mapping the window of rank 1");
        OK(ncclPutSignal(data[0], PART, ncclInt, 0, private[0], 0, 0, 0, 0, comms[0], NULL));
        CHECK(holds(plain[0], PART, WHOLE + PART));
        OK(ncclCommWindowDeregister(comms[1], private[1]));
        REFUSED(ncclGetPeerDevicePointer(private[0], 0, 1, &found), ncclInvalidArgument, "no longer has");
    }

    /* No put lands in a window that has been deregistered. */
    OK(ncclCommWindowDeregister(comms[1], windows[1]));
    fill(data[1], PART, 7);
    OK(ncclPutSignal(data[0], PART, ncclInt, 1, windows[0], 0, 0, 0, 0, comms[0], streams[0]));
    finish(streams[0]), CHECK(holds(data[1], PART, 7));

    /* One rank registers alone. Its put waits for the peer's side, but not once the peer is gone. */
    OK(ncclCommWindowRegister(comms[0], data[0], PART, &lone, NCCL_WIN_DEFAULT));
    OK(ncclCommDestroy(comms[1]));
    REFUSED(ncclPutSignal(data[0], 1, ncclInt, 1, lone, 0, 0, 0, 0, comms[0], streams[0]), ncclRemoteError, "rank 1");
    OK(ncclCommWindowDeregister(comms[0], lone)), OK(ncclCommDestroy(comms[0]));
}
