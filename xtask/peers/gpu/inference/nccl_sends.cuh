// Dispatch and combine as one group of NCCL's sends, with a permuting kernel before it and another after it.
//
// A token crosses to a rank once, and comes back as one row, which is the weighted sum over that rank's experts. What
// stays on its own rank does not go through NCCL. NCCL needs its counts on the host, so they are worked out beforehand,
// and that is not timed.
#pragma once
#include "experts.cuh"
#include "rows.cuh"

namespace sends {

// What follows a token's row, in the same message.
struct Label {
    int choices[TOP_K];
    float weights[TOP_K];
};

// The rows that travel between this rank and another, and then their labels.
struct Parcel {
    bf16* rows;
    int count;

    __host__ __device__ Label* labels(int width) const { return reinterpret_cast<Label*>(rows + size_t(count) * width); }
};

struct State {
    int rank, ranks, width;
    // The parcels of this rank's tokens, and of its experts. Its parcel for itself is in both.
    Parcel of_tokens[MAX_RANKS], of_experts[MAX_RANKS];
    // For each token and rank, the token's row in that rank's parcel, or -1.
    int* slots;
    // For each row that arrived and each of its choices, the local expert's row, or -1.
    int* places;
    // How many rows each parcel has been given so far.
    int* packed;
    ExpertBuffers buffers;

    // The parcel that holds the `index`th of all rows that arrive. `index` becomes the row's place in it.
    __device__ const Parcel& arrival(int& index) const {
        int from = 0;
        while (index >= of_experts[from].count) index -= of_experts[from++].count;
        return of_experts[from];
    }
};

// A block copies a token into the parcel of each rank that has one of its experts.
__global__ void pack(const __grid_constant__ State s) {
    __shared__ int slots[MAX_RANKS];
    int token = blockIdx.x, local_experts = EXPERTS / s.ranks;
    RowPart part = RowPart::read(s.buffers.tokens, token);
    if (int to = threadIdx.x; to < MAX_RANKS) {
        Label label;
        bool is_chosen = false;
#pragma unroll
        for (int k = 0; k < TOP_K; k++) {
            label.choices[k] = s.buffers.choices[token * TOP_K + k], label.weights[k] = s.buffers.weights[token * TOP_K + k];
            is_chosen |= label.choices[k] / local_experts == to;
        }
        s.slots[token * MAX_RANKS + to] = slots[to] = is_chosen ? atomicAdd(&s.packed[to], 1) : -1;
        if (is_chosen) s.of_tokens[to].labels(s.width)[slots[to]] = label;
    }
    for (int local = threadIdx.x; token == 0 && local < local_experts; local += blockDim.x) s.buffers.counts[local] = 0;
    __syncthreads();
    for (int to = 0; to < s.ranks; to++)
        if (slots[to] >= 0) part.write(s.of_tokens[to].rows, slots[to]);
}

// A block copies a row that arrived to each local expert that it names.
__global__ void spread(const __grid_constant__ State s) {
    __shared__ int places[TOP_K];
    int slot = blockIdx.x, local_experts = EXPERTS / s.ranks;
    const Parcel& parcel = s.arrival(slot);
    RowPart part = RowPart::read(parcel.rows, slot);
    if (int k = threadIdx.x; k < TOP_K) {
        unsigned local = parcel.labels(s.width)[slot].choices[k] - s.rank * local_experts;
        places[k] = local < local_experts ? s.buffers.starts[local] + atomicAdd(&s.buffers.counts[local], 1) : -1;
        s.places[blockIdx.x * TOP_K + k] = places[k];
    }
    if (blockIdx.x == 0 && threadIdx.x < MAX_RANKS) s.packed[threadIdx.x] = 0;
    __syncthreads();
    for (int place : places)
        if (place >= 0) part.write(s.buffers.rows, place);
}

// A block replaces a row that arrived by the weighted sum of its local experts' rows.
__global__ void __launch_bounds__(512, 2) collect(const __grid_constant__ State s) {
    int slot = blockIdx.x;
    const Parcel& parcel = s.arrival(slot);
    const Label& label = parcel.labels(s.width)[slot];
    weighted_sum<TOP_K>([&](int k) { return Term{s.buffers.rows, s.places[blockIdx.x * TOP_K + k], label.weights[k]}; }).write(parcel.rows, slot);
}

// A block adds the rows that came back for a token.
__global__ void __launch_bounds__(512, 2) add_up(const __grid_constant__ State s) {
    int token = blockIdx.x;
    weighted_sum<MAX_RANKS>([&](int from) { return Term{s.of_tokens[from].rows, s.slots[token * MAX_RANKS + from], 1}; }).write(s.buffers.output, token);
}

inline Parcel parcel(const Player& player, const Case& c, const Routing& routing, int from, int to) {
    int count = 0;
    for (int token = 0; token < c.tokens; token++)
        count += std::any_of(routing.of(from, token), routing.of(from, token) + TOP_K, [&](int expert) { return expert / routing.local_experts() == to; });
    return {player.allocate<bf16>(count * (c.width + sizeof(Label) / sizeof(bf16))), count};
}

}  // namespace sends

inline void play_nccl_sends(const Player& player, const Case& c, const Library& nccl, ncclComm_t comm, const std::string& settings) {
    using namespace sends;
    Routing routing(player.ranks, c.tokens);
    State s = {player.rank, player.ranks, c.width};
    int threads = row_threads(c), arrivals = 0;
    for (int peer = 0; peer < s.ranks; peer++) {
        s.of_tokens[peer] = parcel(player, c, routing, s.rank, peer);
        s.of_experts[peer] = peer == s.rank ? s.of_tokens[peer] : parcel(player, c, routing, peer, s.rank);
        arrivals += s.of_experts[peer].count;
    }
    s.slots = player.allocate<int>(c.tokens * MAX_RANKS), s.places = player.allocate<int>(arrivals * TOP_K);
    s.packed = player.allocate<int>(MAX_RANKS);
    s.buffers = expert_buffers(player, c, routing, routing.packed_starts(s.rank), routing.most_rows());
    player.settle();

    auto exchange = [&](const Parcel* outgoing, const Parcel* incoming, size_t bytes_per_row) {
        CHECK(nccl.GroupStart());
        for (int peer = 0; peer < s.ranks; peer++) {
            if (peer == s.rank) continue;
            CHECK(nccl.Send(outgoing[peer].rows, outgoing[peer].count * bytes_per_row, ncclUint8, peer, comm, player.stream));
            CHECK(nccl.Recv(incoming[peer].rows, incoming[peer].count * bytes_per_row, ncclUint8, peer, comm, player.stream));
        }
        CHECK(nccl.GroupEnd());
    };
    auto there = [&] { exchange(s.of_tokens, s.of_experts, c.width * sizeof(bf16) + sizeof(Label)); };
    auto back = [&] { exchange(s.of_experts, s.of_tokens, c.width * sizeof(bf16)); };
    auto dispatch = [&] {
        pack<<<c.tokens, threads, 0, player.stream>>>(s);
        there();
        spread<<<arrivals, threads, 0, player.stream>>>(s);
    };
    auto combine = [&] {
        collect<<<arrivals, threads, 0, player.stream>>>(s);
        back();
        add_up<<<c.tokens, threads, 0, player.stream>>>(s);
    };
    // Capturing also makes NCCL connect, at a time when no rank's kernel is waiting for another's.
    int blocks_there = Graph(player.stream, 1, there).blocks(), blocks_back = Graph(player.stream, 1, back).blocks();
    play_experts(player, c, routing, s.buffers, {dispatch, combine, blocks_there, blocks_back, settings});
}
