/* Windows that only some ranks register, or keep. No put may reach the wrong one unnoticed. */
#include "check.h"

static ncclComm_t comms[2];
static cudaStream_t streams[2];
static int *lone, *data[2][2];
static ncclWindow_t windows[2][2];

static void start(void) {
    OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
}

static ncclWindow_t add(int rank, int* memory) {
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comms[rank], memory, PART * sizeof(int), &window, NCCL_WIN_DEFAULT));
    return window;
}

static void add_common(void) {
    EACH(rank, 2) EACH(i, 2) windows[rank][i] = add(rank, data[rank][i]);
}

static void collective(void) {
    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclAllReduce(data[rank][1], data[rank][1], 1, ncclInt, ncclMax, comms[rank], streams[rank]));
    OK(ncclGroupEnd());
    EACH(rank, 2) finish(streams[rank]);
}

static ncclResult_t put(int rank) {
    return ncclPutSignal(data[rank][0], PART, ncclInt, !rank, windows[rank][0], 0, 0, 0, 0, comms[rank], streams[rank]);
}

static ncclResult_t await(int rank) {
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = !rank}, comms[rank], streams[rank]);
}

static void end(void) {
    EACH(rank, 2) OK(ncclCommAbort(comms[rank]));
}

static uint64_t memory_in_use(void) {
    uint64_t bytes;
    OK(ncclCommMemStats(comms[0], ncclStatGpuMemTotal, &bytes));
    return bytes;
}

void lone_windows(void) {
    lone = series(PART, -WHOLE);
    EACH(rank, 2) streams[rank] = new_stream();
    EACH(rank, 2) EACH(i, 2) data[rank][i] = series(PART, rank * WHOLE);

    /* Collectives run all the same. Whether one comes before the common windows or after, either rank's put is an error. */
    EACH(is_before, 2) EACH(rank, 2) {
        start(), add(0, lone);
        is_before ? (collective(), add_common()) : (add_common(), collective());
        REFUSED(put(rank), ncclInvalidUsage, "the same windows");
        CHECK(holds(lone, PART, -WHOLE)), end();
    }

    /* With no collective, rank 1 may only be late with its last window. But rank 0's wait must not succeed. */
    start(), add(0, lone), add_common();
    OK(put(1)), finish(streams[1]), OK(ncclCommDestroy(comms[1]));
    REFUSED(await(0), ncclRemoteError, "the same windows");
    OK(ncclCommAbort(comms[0]));

    /* Here it was only late, and is gone before rank 0 has caught up. */
    start();
    EACH(rank, 2) windows[rank][0] = add(rank, data[rank][0]);
    OK(put(1)), finish(streams[1]), add(1, data[1][1]), OK(ncclCommDestroy(comms[1]));
    add(0, data[0][1]), OK(await(0)), finish(streams[0]), CHECK(holds(data[0][0], PART, WHOLE));
    OK(ncclCommDestroy(comms[0]));

    /* A rank takes its peer's address and deregisters, as PyTorch does for a short-lived tensor. The slower peer gets one too. */
    void* found;
    start(), add_common();
    OK(ncclGetPeerDevicePointer(windows[1][0], 0, 0, &found)), OK(ncclCommWindowDeregister(comms[1], windows[1][0]));
    OK(ncclGetPeerDevicePointer(windows[0][0], 0, 1, &found)), CHECK(holds(found, PART, WHOLE));

    /* More windows take no more memory, and closing one leaves the next open. */
    uint64_t before = memory_in_use();
    EACH(i, 20) EACH(rank, 2) windows[rank][i % 2] = add(rank, data[rank][i % 2]);
    CHECK(memory_in_use() == before);
    OK(ncclGetPeerDevicePointer(windows[0][1], 0, 1, &found)), OK(ncclCommWindowDeregister(comms[1], windows[1][1]));
    fill(data[0][0], PART, 7), OK(put(0)), OK(await(1));
    EACH(rank, 2) finish(streams[rank]);
    CHECK(holds(data[1][0], PART, 7)), end();
}
