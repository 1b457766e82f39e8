/* One rank of a job on the host backend, for the scenarios in xtask/src/clusters/nccl.rs.
 *
 * usage: settings RANK SIZE FOLDER STEP...
 *
 *   shared       Joins by an id that rank 0 makes, and passes on through a file in FOLDER.
 *   own          Joins by an id that this rank makes.
 *   split        Splits the last communicator into one of the same ranks.
 *   NAME=VALUE   Sets a variable, as a program may once it has loaded the library.
 *
 * Each new communicator sums as many elements as it has predecessors, plus one. That tells their calls apart in the log. */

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
        sum(comms[made], made + 1);
        made++;
    }
    while (made > 0) check(ncclCommDestroy(comms[--made]));
    return 0;
}
