/* MPI's f32 all-reduce, out of place, timed the way `weftline bench` times: a checked call, WARM-UP
 * more, a barrier, and the mean over the ranks of the clock around CALLS calls.
 *
 * With -DTHROUGH_NCCL the timed calls go to libnccl, and MPI only starts the ranks and sums up.
 *
 * usage: mpirun -n RANKS mpi_all_reduce BYTES CALLS WARM-UP */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef THROUGH_NCCL
#include <nccl.h>

static ncclComm_t communicator;

static void connect_ranks(int rank, int ranks) {
    ncclUniqueId id;
    if (rank == 0 && ncclGetUniqueId(&id) != ncclSuccess) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    if (ncclCommInitRank(&communicator, ranks, id, rank) != ncclSuccess) MPI_Abort(MPI_COMM_WORLD, 1);
}

static void sum(const float *input, float *output, int count) {
    if (ncclAllReduce(input, output, count, ncclFloat, ncclSum, communicator, NULL) != ncclSuccess) MPI_Abort(MPI_COMM_WORLD, 1);
}
#else
static void connect_ranks(int rank, int ranks) { (void)rank, (void)ranks; }

static void sum(const float *input, float *output, int count) { MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }
#endif

/* Integers, so that every order of summation gives the same bits. */
static float input_of(int rank, size_t index) { return (float)(((index * 4096 + rank) * 0x9e3779b97f4a7c15ull) >> 52); }

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s BYTES CALLS WARM-UP\n", argv[0]);
        return 2;
    }
    int count = (int)(strtoull(argv[1], NULL, 10) / 4), calls = atoi(argv[2]), warm_up = atoi(argv[3]), rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    connect_ranks(rank, ranks);
    float *input = malloc(4 * (size_t)count), *output = malloc(4 * (size_t)count);
    if (!input || !output) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int i = 0; i < count; i++) input[i] = input_of(rank, i);
    memset(output, 0xff, 4 * (size_t)count);

    for (int i = 0; i <= warm_up; i++) sum(input, output, count);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) sum(input, output, count);
    double figures[2] = {(MPI_Wtime() - start) / calls, 0};

    for (int i = 0; i < count; i++) {
        float expected = 0;
        for (int other = 0; other < ranks; other++) expected += input_of(other, i);
        figures[1] += output[i] != expected;
    }
    MPI_Allreduce(MPI_IN_PLACE, figures, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("{\"ranks\":%d,\"results\":[{\"time_us\":%.4f,\"wrong\":%.0f}]}\n", ranks, figures[0] / ranks * 1e6, figures[1]);
    MPI_Finalize();
    return figures[1] != 0;
}
