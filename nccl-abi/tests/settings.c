/* One rank of a job, for the scenarios in xtask/src/clusters/nccl.rs.
 *
 * usage: settings RANK SIZE FOLDER STEP...
 *
 *   shared       Joins by an id that rank 0 makes, and passes on through a file in FOLDER.
 *   own          Joins by an id that this rank makes.
 *   split        Splits the last communicator into one of the same ranks.
 *   join         Like shared, with no sum, so that it suits any backend.
 *   gpus         Makes all ranks of another job, on four GPUs, and has them sum 1 MiB and leave.
 *   NAME=VALUE   Sets a variable, as a program may once it has loaded the library.
 *
 * The first three need the host backend. Each such communicator sums as many elements as it has predecessors, plus one,
 * which tells their calls apart in the log. */

#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_COMMS = 32 };

extern char** environ;
static int rank, size;

static void require(int holds, const char* complaint) {
    if (!holds) {
        fprintf(stderr, "error: %s\n", complaint);
        exit(1);
    }
}

static void check(ncclResult_t result) {
    require(result == ncclSuccess, ncclGetLastError(NULL));
}

static size_t count_variables(void) {
    size_t count = 0;
    while (environ[count]) count++;
    return count;
}

static void share_id(ncclUniqueId* id, const char* folder, int number) {
    char path[4096];
    snprintf(path, sizeof path, "%s/id%d", folder, number);
    if (rank == 0) {
        /* The others get an id even if there is none, so that they fail too and do not wait. */
        ncclResult_t result = ncclGetUniqueId(id);
        FILE* file = fopen(path, "wb");
        require(file && fwrite(id, sizeof *id, 1, file) == 1 && fclose(file) == 0, "writing the id");
        check(result);
    }
    for (size_t read = 0; rank != 0 && read != 1; usleep(2000)) {
        FILE* file = fopen(path, "rb");
        if (file) read = fread(id, sizeof *id, 1, file), fclose(file);
    }
}

static void sum(ncclComm_t comm, int count) {
    int data[MOST_COMMS];
    for (int i = 0; i < count; i++) data[i] = rank + i;
    check(ncclAllReduce(data, data, count, ncclInt32, ncclSum, comm, NULL));
    for (int i = 0; i < count; i++) require(data[i] == size * (size - 1) / 2 + size * i, "a sum is wrong");
}

static void make_current(int gpu) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    int (*retain)(void**, int) = dlsym(driver, "cuDevicePrimaryCtxRetain"), (*set)(void*) = dlsym(driver, "cuCtxSetCurrent");
    require(retain && set && retain(&context, gpu) == 0 && set(context) == 0, "choosing a GPU");
}

/* Only the log says anything of this sum, since the host cannot read a GPU's memory. */
static void sum_on_gpus(void) {
    enum { GPUS = 4, BYTES = 1 << 20 };
    ncclComm_t comms[GPUS];
    void* data[GPUS];
    check(ncclCommInitAll(comms, GPUS, NULL));
    for (int i = 0; i < GPUS; i++) make_current(i), check(ncclMemAlloc(&data[i], BYTES));
    check(ncclGroupStart());
    for (int i = 0; i < GPUS; i++) check(ncclAllReduce(data[i], data[i], BYTES / 4, ncclFloat32, ncclSum, comms[i], NULL));
    check(ncclGroupEnd());
    for (int i = 0; i < GPUS; i++) check(ncclCommDestroy(comms[i]));
    for (int i = 0; i < GPUS; i++) check(ncclMemFree(data[i]));
}

int main(int argc, char** argv) {
    require(argc > 4 && argc <= 4 + MOST_COMMS, "usage: settings RANK SIZE FOLDER STEP...");
    rank = atoi(argv[1]), size = atoi(argv[2]);
    ncclComm_t comms[MOST_COMMS];
    int made = 0;
    for (char** step = argv + 4; *step; step++) {
        if (strchr(*step, '=')) {
            putenv(*step);
            continue;
        }
        if (strcmp(*step, "gpus") == 0) {
            sum_on_gpus();
            continue;
        }
        size_t variables = count_variables();
        ncclUniqueId id = {{0}};
        if (strcmp(*step, "split") == 0) {
            require(made > 0, "there is nothing to split");
            check(ncclCommSplit(comms[made - 1], 0, rank, &comms[made], NULL));
        } else {
            strcmp(*step, "own") == 0 ? check(ncclGetUniqueId(&id)) : share_id(&id, argv[3], made);
            check(ncclCommInitRank(&comms[made], size, id, rank));
        }
        require(count_variables() == variables, "the library has changed the environment");
        if (strcmp(*step, "join") != 0) sum(comms[made], made + 1);
        made++;
    }
    while (made > 0) check(ncclCommDestroy(comms[--made]));
    return 0;
}
