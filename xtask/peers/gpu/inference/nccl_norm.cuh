// NCCL's all-reduce, followed by one kernel that adds the residual and normalises.
#pragma once
#include "norm.cuh"

constexpr int NORM_VECTORS_PER_THREAD = 2;

// A block keeps its row in registers, so each element is read once and written once. The output starts as the sum.
__global__ void add_and_normalise(Vector* __restrict__ output, Vector* __restrict__ residual, const Vector* __restrict__ weight) {
    constexpr int EACH = NORM_VECTORS_PER_THREAD;
    __shared__ float squares_of_warp[32];
    size_t first = size_t(blockIdx.x) * blockDim.x * EACH;
    Vector sums[EACH], totals[EACH], weights[EACH];
#pragma unroll
    for (int v = 0; v < EACH; v++) {
        int column = v * blockDim.x + threadIdx.x;
        sums[v] = load(output + first + column), totals[v] = load(residual + first + column), weights[v] = load(weight + column);
    }
    float squares = 0;
#pragma unroll
    for (int v = 0; v < EACH; v++) {
#pragma unroll
        for (int i = 0; i < Vector::LENGTH; i++) {
            totals[v].of[i] += sums[v].of[i];
            squares += float(totals[v].of[i]) * float(totals[v].of[i]);
        }
        store(residual + first + v * blockDim.x + threadIdx.x, totals[v]);
    }
    auto over_warp = [](float term) {
        for (int distance = 16; distance > 0; distance /= 2) term += __shfl_xor_sync(~0u, term, distance);
        return term;
    };
    squares_of_warp[threadIdx.x / 32] = over_warp(squares);
    __syncthreads();
    squares = over_warp(threadIdx.x % 32 < blockDim.x / 32 ? squares_of_warp[threadIdx.x % 32] : 0);
    float scale = rsqrtf(squares / (blockDim.x * EACH * Vector::LENGTH) + EPSILON);
#pragma unroll
    for (int v = 0; v < EACH; v++) {
#pragma unroll
        for (int i = 0; i < Vector::LENGTH; i++) totals[v].of[i] = float(totals[v].of[i]) * scale * float(weights[v].of[i]);
        store(output + first + v * blockDim.x + threadIdx.x, totals[v]);
    }
}

inline void play_nccl_norm(const Player& player, const Case& c, const Library& nccl, ncclComm_t comm, const std::string& settings) {
    int threads = c.vectors() / NORM_VECTORS_PER_THREAD;
    if (c.vectors() % (32 * NORM_VECTORS_PER_THREAD) != 0 || threads > 1024) fail("the norm needs a multiple of 512 up to 16384 as its width");
    NormBuffers buffers = norm_buffers(player, c);
    auto vectors = [](bf16* elements) { return reinterpret_cast<Vector*>(elements); };
    auto all_reduce = [&] { CHECK(nccl.AllReduce(buffers.input, buffers.output, c.count(), ncclBfloat16, ncclSum, comm, player.stream)); };
    // Capturing also makes NCCL connect, at a time when no rank's kernel is waiting for another's.
    int blocks = Graph(player.stream, 1, all_reduce).blocks();
    play_norm(player, c, buffers, settings, blocks, [&] {
        all_reduce();
        add_and_normalise<<<c.tokens, threads, 0, player.stream>>>(vectors(buffers.output), vectors(buffers.residual), vectors(buffers.weight));
    });
}
