// The all-reduce with a residual and RMSNorm: its buffers, its timing and its check.
#pragma once
#include "player.cuh"

constexpr float EPSILON = 1e-5f;
// The residual grows by at most 2 in each call of a graph, and bf16 is exact up to 256.
constexpr int MOST_NORM_CALLS = 100;

struct NormBuffers {
    bf16 *input, *residual, *weight, *output;
};

namespace norm_data {

__device__ inline float sum(int round, size_t index) { return random_below(5, round, 0, index) - 2; }
__device__ inline float residual(size_t index) { return random_below(63, 2, 0, index) - 31; }
__device__ inline float weight(int column) { return 0.5f + random_below(16, 3, 0, column) / 16.f; }

// Small integers, of which rank 0's makes up the sum.
__device__ inline float input(int round, int rank, int ranks, size_t index) {
    auto term = [&](int other) { return float(random_below(17, round, other, index) - 8); };
    float rest = sum(round, index);
    for (int other = 1; other < ranks; other++) rest -= term(other);
    return rank == 0 ? rest : term(rank);
}

// A block for each row, here and in the check.
static __global__ void fill(Case c, int round, int rank, int ranks, NormBuffers buffers) {
    for (int column = threadIdx.x; column < c.width; column += blockDim.x) {
        size_t index = size_t(blockIdx.x) * c.width + column;
        buffers.input[index] = input(round, rank, ranks, index);
        buffers.residual[index] = residual(index);
        if (blockIdx.x == 0) buffers.weight[column] = weight(column);
    }
}

static __global__ void count_wrong(Case c, int round, NormBuffers buffers, unsigned long long* wrong) {
    __shared__ unsigned squares;
    size_t first = size_t(blockIdx.x) * c.width;
    auto total = [&](int column) { return residual(first + column) + c.calls * sum(round, first + column); };
    if (threadIdx.x == 0) squares = 0;
    __syncthreads();
    for (int column = threadIdx.x; column < c.width; column += blockDim.x) atomicAdd(&squares, unsigned(total(column) * total(column)));
    __syncthreads();
    float scale = 1 / sqrtf(float(squares) / c.width + EPSILON);
    for (int column = threadIdx.x; column < c.width; column += blockDim.x) {
        if (float(buffers.residual[first + column]) != total(column)) atomicAdd(wrong, 1);
        if (!is_close(buffers.output[first + column], total(column) * scale * weight(column))) atomicAdd(wrong, 1);
    }
}

}  // namespace norm_data

inline NormBuffers norm_buffers(const Player& player, const Case& c) {
    if (c.calls > MOST_NORM_CALLS) fail("the norm can be checked after at most " + std::to_string(MOST_NORM_CALLS) + " calls");
    auto rows = [&] { return player.allocate<bf16>(c.count()); };
    NormBuffers buffers = {rows(), rows(), player.allocate<bf16>(c.width), rows()};
    player.settle();
    return buffers;
}

// Checks a graph of calls before it is timed, and on other data afterwards.
inline void play_norm(const Player& player, const Case& c, NormBuffers buffers, const std::string& settings, int blocks,
                      const std::function<void()>& call) {
    Graph graph(player.stream, c.calls, call);
    auto check = [&](int round) {
        norm_data::fill<<<c.tokens, 256, 0, player.stream>>>(c, round, player.rank, player.ranks, buffers);
        player.spoil(buffers.output, c.count());
        player.run(graph);
        norm_data::count_wrong<<<c.tokens, 256, 0, player.stream>>>(c, round, buffers, player.wrong);
    };
    check(0);
    double time_us = player.microseconds(c, graph);
    check(1);
    player.report("all_reduce_rmsnorm", c, settings, time_us, blocks);
}
