// Dispatch and combine: the routing, the buffers, the timing and the check.
#pragma once
#include "player.cuh"

constexpr int EXPERTS = 256, TOP_K = 8;

// Every rank's choices: for each token, `TOP_K` different experts, all equally likely.
struct Routing {
    int ranks, tokens;
    std::vector<int> choices;
    std::vector<int> counts = std::vector<int>(EXPERTS);

    Routing(int ranks, int tokens) : ranks(ranks), tokens(tokens) {
        for (size_t draw = 0; choices.size() < size_t(ranks) * tokens * TOP_K; draw++) {
            int expert = random_below(EXPERTS, 0, 0, draw);
            if (std::count(choices.end() - choices.size() % TOP_K, choices.end(), expert) > 0) continue;
            choices.push_back(expert);
            counts[expert]++;
        }
    }

    const int* of(int rank, int token) const { return &choices[(size_t(rank) * tokens + token) * TOP_K]; }
    int local_experts() const { return EXPERTS / ranks; }

    // Where the rows of each expert of a rank start if they are packed, and then where they end.
    std::vector<int> packed_starts(int rank) const {
        std::vector<int> starts = {0};
        for (int local = 0; local < local_experts(); local++) starts.push_back(starts.back() + counts[rank * local_experts() + local]);
        return starts;
    }

    int most_rows() const {
        int most = 0;
        for (int rank = 0; rank < ranks; rank++) most = std::max(most, packed_starts(rank).back());
        return most;
    }
};

// One rank's memory on the device.
struct ExpertBuffers {
    // What the calls read.
    bf16* tokens;
    int* choices;
    float* weights;
    // What dispatch writes, and combine reads: the experts' rows, in any order within an expert, and their numbers.
    bf16* rows;
    int* counts;
    // What combine writes.
    bf16* output;
    // The row at which each local expert starts.
    int* starts;
    size_t capacity;
};

namespace expert_data {

// A token's first three elements say whose it is and which, so that a row can be checked wherever it lies.
__device__ inline float element(Case c, int round, int rank, int token, int column) {
    if (column < 3) return column == 0 ? rank : column == 1 ? token / 256 : token % 256;
    return random_below(32, 1 + round, rank, size_t(token) * c.width + column);
}

// No term is much smaller than another, so that a missing one shows.
__host__ __device__ inline float weight(int rank, int token, int k) { return (4 + random_below(4, 3, rank, token * TOP_K + k)) / 32.f; }

// All that an expert does is to multiply by this.
__device__ inline float factor(int expert) { return 1 + expert % 2; }

__global__ void fill(Case c, int round, int rank, bf16* tokens) {
    for (int column = threadIdx.x; column < c.width; column += blockDim.x)
        tokens[size_t(blockIdx.x) * c.width + column] = element(c, round, rank, blockIdx.x, column);
}

struct Truth {
    int ranks;
    // Those of all ranks and experts.
    const int *choices, *counts;
    // For each choice, whether its row was found.
    int* is_found;
};

// Checks a local expert's rows, and then does its work on them. The grid's second dimension is the expert.
__global__ void check_and_apply(Case c, int round, int rank, Truth truth, ExpertBuffers buffers, bool applies_weights,
                                unsigned long long* wrong) {
    int local = blockIdx.y, expert = rank * gridDim.y + local;
    if (blockIdx.x == 0 && threadIdx.x == 0 && buffers.counts[local] != truth.counts[expert]) atomicAdd(wrong, 1);
    for (int index = blockIdx.x; index < truth.counts[expert]; index += gridDim.x) {
        bf16* row = buffers.rows + size_t(buffers.starts[local] + index) * c.width;
        unsigned source = float(row[0]), token = float(row[1]) * 256 + float(row[2]), k = 0;
        size_t first = (size_t(source) * c.tokens + token) * TOP_K;
        if (source >= truth.ranks || token >= c.tokens) k = TOP_K;
        while (k < TOP_K && truth.choices[first + k] != expert) k++;
        __syncthreads();
        if (threadIdx.x == 0 && (k == TOP_K || atomicExch(&truth.is_found[first + k], 1))) atomicAdd(wrong, c.width);
        for (int column = threadIdx.x; k < TOP_K && column < c.width; column += blockDim.x) {
            if (float(row[column]) != element(c, round, source, token, column)) atomicAdd(wrong, 1);
            row[column] = float(row[column]) * factor(expert) * (applies_weights ? weight(source, token, k) : 1);
        }
    }
}

// Each term of the sum is the token, multiplied by its weight and by its expert's factor if those were applied.
__global__ void check_output(Case c, int round, int rank, ExpertBuffers buffers, bool has_weights, bool has_factors,
                             unsigned long long* wrong) {
    int token = blockIdx.x;
    float gain = 0;
    for (int k = 0; k < TOP_K; k++)
        gain += (has_weights ? weight(rank, token, k) : 1) * (has_factors ? factor(buffers.choices[token * TOP_K + k]) : 1);
    for (int column = threadIdx.x; column < c.width; column += blockDim.x)
        if (!is_close(buffers.output[size_t(token) * c.width + column], gain * element(c, round, rank, token, column))) atomicAdd(wrong, 1);
}

}  // namespace expert_data

// There is room for `capacity` rows.
inline ExpertBuffers expert_buffers(const Player& player, const Case& c, const Routing& routing, const std::vector<int>& starts, size_t capacity) {
    if (EXPERTS % player.ranks != 0) fail("the experts cannot be shared equally among the ranks");
    const int* own = routing.of(player.rank, 0);
    std::vector<float> weights;
    for (int i = 0; i < c.tokens * TOP_K; i++) weights.push_back(expert_data::weight(player.rank, i / TOP_K, i % TOP_K));
    return {player.allocate<bf16>(c.count()),
            player.upload(std::vector<int>(own, own + c.tokens * TOP_K)),
            player.upload(weights),
            player.allocate<bf16>(capacity * c.width),
            player.allocate<int>(routing.local_experts()),
            player.allocate<bf16>(c.count()),
            player.upload(starts),
            capacity};
}

// One way to dispatch and combine.
struct ExpertCalls {
    std::function<void()> dispatch, combine;
    int dispatch_blocks, combine_blocks;
    std::string settings;
    // Whether combine only adds, and leaves the weights to the experts.
    bool experts_apply_weights = false;
};

// Times dispatch, combine, and the two in turn. Results are checked before the timing, and on other data afterwards.
inline void play_experts(const Player& player, const Case& c, const Routing& routing, ExpertBuffers buffers, const ExpertCalls& calls) {
    expert_data::Truth truth = {player.ranks, player.upload(routing.choices), player.upload(routing.counts),
                                player.allocate<int>(routing.choices.size())};
    player.settle();
    Graph dispatches(player.stream, c.calls, calls.dispatch), combines(player.stream, c.calls, calls.combine);
    Graph both(player.stream, c.calls, [&] { calls.dispatch(), calls.combine(); });
    auto check = [&](int round) {
        expert_data::fill<<<c.tokens, 256, 0, player.stream>>>(c, round, player.rank, buffers.tokens);
        player.spoil(buffers.rows, buffers.capacity * c.width);
        player.spoil(buffers.counts, routing.local_experts());
        player.spoil(buffers.output, c.count());
        CHECK(cudaMemsetAsync(truth.is_found, 0, routing.choices.size() * sizeof(int), player.stream));
        player.run(dispatches);
        expert_data::check_and_apply<<<dim3(32, routing.local_experts()), 256, 0, player.stream>>>(
            c, round, player.rank, truth, buffers, calls.experts_apply_weights, player.wrong);
        player.run(combines);
        expert_data::check_output<<<c.tokens, 256, 0, player.stream>>>(c, round, player.rank, buffers, true, true, player.wrong);
        // In the third graph no expert works between the calls.
        player.spoil(buffers.output, c.count());
        player.run(both);
        expert_data::check_output<<<c.tokens, 256, 0, player.stream>>>(c, round, player.rank, buffers, !calls.experts_apply_weights, false,
                                                                       player.wrong);
    };
    check(0);
    double dispatch_us = player.microseconds(c, dispatches), combine_us = player.microseconds(c, combines);
    double both_us = player.microseconds(c, both);
    check(1);
    player.report("dispatch", c, calls.settings, dispatch_us, calls.dispatch_blocks);
    player.report("combine", c, calls.settings, combine_us, calls.combine_blocks);
    player.report("moe", c, calls.settings, both_us, std::max(calls.dispatch_blocks, calls.combine_blocks));
}
