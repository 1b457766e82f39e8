/* Suspending and resuming, and the statistics that show it. */
#include "check.h"

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
    uint64_t value = -1;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

void suspension(ncclComm_t comm, int me) {
    uint64_t releasable = statistic(comm, ncclStatGpuMemSuspend), value;
    int* data = series(1, 0);
    /* Ranks with only a network between them may have no device memory to give back. */
    CHECK(releasable >= 1 << 20 || ncclTeamLsa(comm).nRanks == 1);
    CHECK(releasable + statistic(comm, ncclStatGpuMemPersist) == statistic(comm, ncclStatGpuMemTotal));
    REFUSED(ncclCommMemStats(comm, 4, &value), ncclInvalidArgument, "not a statistic");
    REFUSED(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommSuspend(comm, 0)), CHECK(!statistic(comm, ncclStatGpuMemSuspended));

    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1 && statistic(comm, ncclStatGpuMemSuspend) == releasable);
    REFUSED(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended already");
    REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream), ncclInvalidArgument, "suspended");
    OK(ncclGroupStart()), OK(ncclCommResume(comm)), OK(ncclGroupEnd());
    CHECK(!statistic(comm, ncclStatGpuMemSuspended));
    check_place(comm, me, RANKS);

    /* The signals have kept their counts. */
    OK(ncclSignal((me + 1) % RANKS, 0, 0, 0, comm, stream));
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = (me + 2) % RANKS}, comm, stream));
    finish(stream), OK(ncclMemFree(data));
}
