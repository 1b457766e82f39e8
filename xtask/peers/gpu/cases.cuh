// The calls that are timed, their inputs, and what they must yield.
#pragma once
#include <cuda_bf16.h>

#include "library.cuh"
#include "ranks.cuh"

constexpr int COALESCED_CALLS = 100;

enum Op { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, SEND_RECEIVE, SEND, UNEVEN, COALESCED, OPS };
constexpr const char* OP_NAMES[OPS] = {"all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast",
                                       "sendrecv",   "send",       "uneven",         "coalesced"};

// As in nccl-tests, the size is that of a call's longer buffer.
struct Case {
    Op op;
    bool is_bf16;
    size_t bytes;
    int ranks;

    __host__ __device__ size_t element() const { return is_bf16 ? 2 : 4; }
    __host__ __device__ size_t count() const { return bytes / element(); }
    __host__ __device__ size_t part() const { return count() / ranks; }
    __host__ __device__ size_t inputs() const { return op == COALESCED ? COALESCED_CALLS * count() : count(); }
    __host__ __device__ size_t outputs(int rank) const {
        if (op == SEND) return rank == 1 ? count() : 0;
        if (op == UNEVEN) return received_before(ranks, rank);
        return op == COALESCED || op == REDUCE_SCATTER ? inputs() / ranks : count();
    }

    // In the uneven all-to-all a rank keeps 2 units, and sends 3 to the next rank, 4 to the one after, and so on.
    // A unit is a multiple of 16 bytes, as the rows of a tensor are.
    __host__ __device__ size_t share(int from, int to) const {
        size_t unit = bytes / (ranks * (ranks + 3) / 2) / 16 * 16 / element();
        return unit * (2 + (to + ranks - from) % ranks);
    }
    __host__ __device__ size_t sent_before(int from, int to) const {
        size_t sum = 0;
        for (int other = 0; other < to; other++) sum += share(from, other);
        return sum;
    }
    __host__ __device__ size_t received_before(int from, int to) const {
        size_t sum = 0;
        for (int other = 0; other < from; other++) sum += share(other, to);
        return sum;
    }
};

struct Buffers {
    char *input, *output;
};

inline void issue(const Library& nccl, Case c, Buffers buffers, int rank, ncclComm_t comm, cudaStream_t stream) {
    auto [input, output] = buffers;
    ncclDataType_t type = c.is_bf16 ? ncclBfloat16 : ncclFloat;
    switch (c.op) {
        case ALL_REDUCE: CHECK(nccl.AllReduce(input, output, c.count(), type, ncclSum, comm, stream)); return;
        case ALL_GATHER: CHECK(nccl.AllGather(input, output, c.part(), type, comm, stream)); return;
        case REDUCE_SCATTER: CHECK(nccl.ReduceScatter(input, output, c.part(), type, ncclSum, comm, stream)); return;
        case ALL_TO_ALL: CHECK(nccl.AlltoAll(input, output, c.part(), type, comm, stream)); return;
        case BROADCAST: CHECK(nccl.Broadcast(input, output, c.count(), type, 0, comm, stream)); return;
        case SEND:
            if (rank == 0) CHECK(nccl.Send(input, c.count(), type, 1, comm, stream));
            if (rank == 1) CHECK(nccl.Recv(output, c.count(), type, 0, comm, stream));
            return;
        default: break;
    }
    CHECK(nccl.GroupStart());
    if (c.op == SEND_RECEIVE) {
        CHECK(nccl.Send(input, c.count(), type, (rank + 1) % c.ranks, comm, stream));
        CHECK(nccl.Recv(output, c.count(), type, (rank + c.ranks - 1) % c.ranks, comm, stream));
    } else if (c.op == UNEVEN) {
        // This is how PyTorch's `all_to_all_single` calls the library.
        for (int peer = 0; peer < c.ranks; peer++) {
            CHECK(nccl.Send(input + c.sent_before(rank, peer) * c.element(), c.share(rank, peer), type, peer, comm, stream));
            CHECK(nccl.Recv(output + c.received_before(peer, rank) * c.element(), c.share(peer, rank), type, peer, comm, stream));
        }
    } else {
        for (int i = 0; i < COALESCED_CALLS; i++)
            CHECK(nccl.ReduceScatter(input + i * c.bytes, output + i * c.bytes / c.ranks, c.part(), type, ncclSum, comm, stream));
    }
    CHECK(nccl.GroupEnd());
}

// Integers below 32, so that a sum of 8 is exact in bf16 and in any order.
__device__ inline float input_of(int rank, size_t index) {
    unsigned long long mixed = (index * MAX_RANKS + rank + 1) * 0x9e3779b97f4a7c15ull;
    return float((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull >> 59);
}

__device__ inline float expected(Case c, int rank, size_t i) {
    size_t part = c.part();
    if (c.op == ALL_GATHER) return input_of(i / part, i % part);
    if (c.op == ALL_TO_ALL) return input_of(i / part, rank * part + i % part);
    if (c.op == BROADCAST || c.op == SEND) return input_of(0, i);
    if (c.op == UNEVEN) {
        int from = 0;
        for (; i >= c.share(from, rank); from++) i -= c.share(from, rank);
        return input_of(from, c.sent_before(from, rank) + i);
    }
    if (c.op == SEND_RECEIVE) return input_of((rank + c.ranks - 1) % c.ranks, i);
    if (c.op != ALL_REDUCE) i = i / part * c.count() + rank * part + i % part;
    float sum = 0;
    for (int other = 0; other < c.ranks; other++) sum += input_of(other, i);
    return sum;
}

__global__ void fill(Case c, int rank, char* input) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < c.inputs(); i += gridDim.x * blockDim.x) {
        if (c.is_bf16) reinterpret_cast<__nv_bfloat16*>(input)[i] = input_of(rank, i);
        else reinterpret_cast<float*>(input)[i] = input_of(rank, i);
    }
}

__global__ void count_wrong(Case c, int rank, const char* output, unsigned long long* wrong) {
    size_t outputs = c.outputs(rank);
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < outputs; i += gridDim.x * blockDim.x) {
        float found = c.is_bf16 ? float(reinterpret_cast<const __nv_bfloat16*>(output)[i]) : reinterpret_cast<const float*>(output)[i];
        if (found != expected(c, rank, i)) atomicAdd(wrong, 1);
    }
}

struct AllBuffers {
    Buffers of[MAX_RANKS];
};

// The floor of an f32 all-reduce: one kernel that reads every input once and writes every output once.
__global__ void floor_kernel(const __grid_constant__ AllBuffers buffers, int ranks, size_t vectors) {
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= vectors) return;
    float4 terms[MAX_RANKS] = {}, sum = {};
#pragma unroll
    for (int rank = 0; rank < MAX_RANKS; rank++)
        if (rank < ranks) terms[rank] = reinterpret_cast<const float4*>(buffers.of[rank].input)[i];
#pragma unroll
    for (float4 v : terms) sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
    for (int rank = 0; rank < ranks; rank++) reinterpret_cast<float4*>(buffers.of[rank].output)[i] = sum;
}
