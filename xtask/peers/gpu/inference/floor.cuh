// The floors of dispatch and of combine: one kernel each, which rank 0 launches for all ranks on the whole GPU.
//
// Dispatch reads every token once and writes its `TOP_K` rows. Combine reads those rows and writes the token's sum once.
// Nothing is staged, no rank waits for another, and each row's place is worked out beforehand.
#pragma once
#include "experts.cuh"
#include "rows.cuh"

namespace floors {

struct State {
    int local_experts;
    // For each rank, token and choice, the row on the expert's rank.
    const int* places;
    const int* counts;
    ExpertBuffers of[MAX_RANKS];

    // In both grids, the first dimension is the token and the second its rank.
    __device__ bf16* rows(int k) const { return of[of[blockIdx.y].choices[blockIdx.x * TOP_K + k] / local_experts].rows; }
    __device__ int place(int k) const { return places[(blockIdx.y * gridDim.x + blockIdx.x) * TOP_K + k]; }
};

__global__ void dispatch(const __grid_constant__ State s) {
    RowPart part = RowPart::read(s.of[blockIdx.y].tokens, blockIdx.x);
    bf16* rows[TOP_K];
    int places[TOP_K];
#pragma unroll
    for (int k = 0; k < TOP_K; k++) rows[k] = s.rows(k), places[k] = s.place(k);
#pragma unroll
    for (int k = 0; k < TOP_K; k++) part.write(rows[k], places[k]);
    for (int local = threadIdx.x; blockIdx.x == 0 && local < s.local_experts; local += blockDim.x)
        s.of[blockIdx.y].counts[local] = s.counts[blockIdx.y * s.local_experts + local];
}

__global__ void __launch_bounds__(512, 2) combine(const __grid_constant__ State s) {
    const ExpertBuffers& own = s.of[blockIdx.y];
    weighted_sum<TOP_K>([&](int k) { return Term{s.rows(k), s.place(k), own.weights[blockIdx.x * TOP_K + k]}; }).write(own.output, blockIdx.x);
}

}  // namespace floors

inline void play_floor(const Player& player, const Case& c) {
    Routing routing(player.ranks, c.tokens);
    std::vector<int> next, places;
    for (int rank = 0; rank < player.ranks; rank++) std::copy_n(routing.packed_starts(rank).begin(), routing.local_experts(), std::back_inserter(next));
    for (int expert : routing.choices) places.push_back(next[expert]++);
    floors::State s = {routing.local_experts(), player.upload(places), player.upload(routing.counts)};
    ExpertBuffers own = expert_buffers(player, c, routing, routing.packed_starts(player.rank), routing.most_rows());
    std::copy_n(gather(player.rank, own).begin(), player.ranks, s.of);
    auto on_rank_0 = [&](void (*kernel)(floors::State)) {
        return [&, kernel] {
            if (player.rank == 0) kernel<<<dim3(c.tokens, player.ranks), row_threads(c), 0, player.stream>>>(s);
        };
    };
    play_experts(player, c, routing, own, {on_rank_0(floors::dispatch), on_rank_0(floors::combine), 0, 0, ""});
}
