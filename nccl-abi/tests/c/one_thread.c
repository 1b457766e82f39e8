/* One thread that drives several ranks: groups, bad arguments, configs and ids. It needs the host backend. */
#include "check.h"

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

void one_thread(void) {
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

    CHECK(ncclTeamWorld(comms[1]).nRanks == 2 && ncclTeamWorld(comms[1]).rank == 1 && !ncclTeamWorld(children[0]).nRanks);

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
void stranger(void) {
    ncclUniqueId id;
    ncclComm_t comm;
    OK(ncclGetUniqueId(&id));
    char* ours = strdup(getenv("WEFTLINE_TOKEN"));
    setenv("WEFTLINE_TOKEN", "theirs", 1);
    REFUSED(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "WEFTLINE_TOKEN");
    setenv("WEFTLINE_TOKEN", ours, 1), free(ours);
    OK(ncclCommInitRank(&comm, 1, id, 0)), OK(ncclCommDestroy(comm));
}
