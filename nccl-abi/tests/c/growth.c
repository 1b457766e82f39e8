/* Two ranks take in the third, in each of the ways that NCCL allows. */
#include "check.h"

/* Passes the id from the rank `root` to all others. */
static void share(ncclUniqueId* id, int root, ncclComm_t comm) {
    void* copy = series(sizeof *id, 0);
    copy_bytes(copy, id, sizeof *id, TO_DEVICE);
    OK(ncclBcast(copy, sizeof *id, ncclChar, root, comm, stream));
    copy_bytes(id, copy, sizeof *id, TO_HOST), OK(ncclMemFree(copy));
}

void growth(ncclComm_t world, int me) {
    ncclComm_t pair, larger;
    ncclUniqueId id = {0};
    OK(ncclCommSplit(world, me < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, NULL));
    if (pair) {
        REFUSED(ncclCommGrow(pair, 2, NULL, -1, &larger, NULL), ncclInvalidArgument, "at least 3");
        REFUSED(ncclCommGrow(pair, RANKS, NULL, me, &larger, NULL), ncclInvalidArgument, "the rank -1");
        REFUSED(ncclCommGrow(pair, RANKS, NULL, -1, &larger, NULL), ncclInvalidArgument, "no id");
    } else {
        REFUSED(ncclCommGrow(NULL, RANKS, NULL, me, &larger, NULL), ncclInvalidArgument, "uniqueId is null");
    }

    EACH(maker, 2) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = maker == 0;
        if (me == maker) OK(ncclCommGetUniqueId(pair, &id));
        share(&id, maker, world);
        /* A refusal keeps the id. */
        if (pair) REFUSED(ncclCommGrow(pair, RANKS + me, NULL, -1, &larger, NULL), ncclInvalidArgument, "same size");
        ncclResult_t code = ncclCommGrow(pair, RANKS, me == 1 ? NULL : &id, pair ? -1 : me, &larger, &config);
        CHECK(code == (pair || config.blocking ? ncclSuccess : ncclInProgress)), OK(settle(larger));
        check_place(larger, me, RANKS);
        if (pair) check_place(pair, me, 2);
        OK(ncclCommDestroy(larger));
    }

    /* Revoking ends every rank's work, so the others must have finished theirs. */
    check_place(world, me, RANKS);

    /* A revoked communicator can still be split, and grow, as PyTorch has it do when a job is reconfigured. */
    if (pair) OK(ncclCommRevoke(pair, NCCL_REVOKE_DEFAULT));
    /* The id that a rank passes counts, and not one that it has made. */
    if (pair) OK(ncclCommGetUniqueId(pair, &id));
    share(&id, 0, world);
    OK(ncclCommGrow(pair, RANKS, &id, pair ? -1 : me, &larger, NULL)), OK(ncclCommAbort(pair));
    check_place(larger, me, RANKS), check_place(world, me, RANKS);
    OK(ncclCommRevoke(larger, NCCL_REVOKE_DEFAULT));
    EACH(round, 2) {
        OK(ncclCommSplit(larger, 0, -me, &pair, NULL));
        check_place(pair, RANKS - 1 - me, RANKS), OK(ncclCommDestroy(pair));
    }
    OK(ncclCommDestroy(larger));
}
