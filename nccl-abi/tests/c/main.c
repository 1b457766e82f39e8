/* libnccl's tests in C.
 *
 *     tests alone SYMBOLS           on the host backend, with the file that lists NCCL's symbols
 *     tests thread                  one thread's ranks, on any backend
 *     weftline run -n 3 -- tests job    on any backend
 *     tests version                 prints Weftline's version
 */
#include "check.h"

void fail(const char* file, int line, const char* fact) {
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, fact, ncclGetLastError(NULL));
    exit(1);
}

ncclResult_t settle(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress) OK(ncclCommGetAsyncError(comm, &state)), usleep(1000);
    return state;
}

void check_place(ncclComm_t comm, int rank, int ranks) {
    int found[3], *one = series(1, 1);
    OK(ncclCommUserRank(comm, found)), OK(ncclCommCount(comm, found + 1)), OK(ncclCommCuDevice(comm, found + 2));
    OK(ncclAllReduce(one, one, 1, ncclInt, ncclSum, comm, stream));
    CHECK(found[0] == rank && found[1] == ranks && found[2] == device && holds(one, 1, ranks));
    OK(ncclMemFree(one));
}

static void job(void) {
    ncclComm_t comm;
    int me;
    OK(weftlineCommInitFromEnv(&comm, NULL)), OK(ncclCommUserRank(comm, &me)), OK(ncclCommCuDevice(comm, &device));
    open_device();
    check_place(comm, me, RANKS);
    leniency(comm, me);
    call_configs(comm, me);
    addresses(comm, me);
    one_sided(comm, me);
    suspension(comm, me);
    growth(comm, me);
    OK(ncclCommDestroy(comm));
    if (me) exit(0);
}

int main(int count, char** arguments) {
    const char* mode = count > 1 ? arguments[1] : "";
    setenv("WEFTLINE_BACKEND", "host", 0), setenv("WEFTLINE_TIMEOUT", "60", 1), setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    if (!strcmp(mode, "version")) return puts(weftlineGetVersion()) < 0;
    if (!strcmp(mode, "job")) {
        job();
    } else if (!strcmp(mode, "thread")) {
        grouped_windows();
        windows_of_one_thread();
        lone_windows();
    } else {
        CHECK(!strcmp(mode, "alone") && count == 3);
        processes();
        symbols(arguments[2]);
        one_thread();
        stranger();
    }
    printf("libnccl, %s: every check passed\n", mode);
}
