// The kernel for a few short calls: jobs whose pieces have a block and one chunk each, and whose plans only move data
// between the call's buffers and packets.
//
// Such a call takes less time than interpreting its plan would, so the host resolves the plan to
// addresses (hal-cuda's `executor/express.rs`).
#pragma once
#include "relay.cuh"

struct ExpressStep {
    u8 first;  // The word of its first relay.
    bool is_deep;
    u16 items;   // Tiles in all.
    u32 tiling;  // The tiles per relay in the low 10 bits, and above them 2^20 over that, rounded up.
};

// A word per peer follows: its mailbox for this rank, with its member number on top. Then come the steps' relays.
struct Errand {
    Job job;
    u32 chunk;  // In bytes.
    u16 next;   // The word of the next errand.
    u8 peers;
    u8 step_count;
    ExpressStep steps[3];
};
static_assert(sizeof(Errand) == sizeof(Job) + 32, "the host's Errand");

// A batch, and then the errands. Each takes as many blocks as it has pieces.
struct Express {
    u64 words[EXPRESS_WORDS];
};
static_assert(EXPRESS_WORDS <= THREADS, "a word per thread");

__shared__ u64 express[EXPRESS_WORDS];

template <typename Record>
INLINE const Record& record_at(u32 word) {
    return *reinterpret_cast<const Record*>(express + word);
}

// This thread's share of a step's tile number `item`. `start` is where the piece's chunk lies in each part.
INLINE Tile tile_of(ExpressStep step, u32 item, u32 start, u32 chunk) {
    u32 index = item * (step.tiling >> 10) >> 20, tile = item - index * (step.tiling & 1023);
    Relay relay = record_at<Relay>(step.first + index * (sizeof(Relay) / 8));
    u32 at = (tile * (step.is_deep ? EXPRESS_DEPTH : 1) * 32 + lane()) * 8;
    return {relay, express + relay.places, start, at, min(max(relay.size, start) - start, chunk)};
}

// False, in every thread, if the block has given up.
INLINE bool run_errand() {
    const Errand* errand = &record_at<Errand>(sizeof(Batch) / 8);
    while (blockIdx.x >= errand->job.first_worker + errand->job.pieces) errand = &record_at<Errand>(errand->next);

    const Job& job = errand->job;
    u32 number = blockIdx.x - job.first_worker, warp = threadIdx.x / 32, chunk = errand->chunk, start = number * chunk;
    Brief brief(record_at<Batch>(0), job, number);
    auto peer = [&] { return reinterpret_cast<const u64*>(errand + 1)[my_mailbox()]; };
    auto member = [&] { return bits<56, 8>(peer()); };
    bool greets = my_mailbox() < errand->peers;
    ExpressStep step = errand->steps[0];
    Tile tile = tile_of(step, warp < step.items ? warp : 0, start, chunk);

    await_earlier_launches();
    // The first data and the counter are on their way together.
    u64 first_word = warp < step.items ? tile.read(0) : 0;
    if (!brief.open()) return false;
    if (job.role == SENDER) {
        u64 previous = brief.own + COUNTER_SIZE + (brief.half() ^ 1) * job.mailboxes;
        auto is_free = [&] { return Header::has_begun(previous, brief.sequence - 1); };
        if (__syncthreads_or(greets && !brief.await(is_free, member))) return false;
    }
    if (greets) brief.greet(peer() & WORD_MASK);

    bool failed = false;
#pragma unroll 1
    for (u32 next = 1, item = warp;;) {
        if (item < step.items && tile.has(0) && !failed)
            failed = !(step.is_deep ? run_tile<EXPRESS_DEPTH>(brief, tile, first_word) : run_tile<1>(brief, tile, first_word));
        item += WARPS;
        bool ends_step = item >= step.items;
        if (ends_step) {
            if (next == errand->step_count) break;
            step = errand->steps[next++];
            item = warp;
        }
        if (item < step.items) {
            tile = tile_of(step, item, start, chunk);
            first_word = tile.read(0);
        }
        // In place, a step may overwrite what the one before it has read, but never what a later one reads.
        if (ends_step) __syncthreads();
    }

    if (greets && job.role != SENDER && !failed) failed = !brief.await_greeting(job.role == COLLECTIVE ? member() : 0, member());
    return brief.close(failed);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_express(const Express __grid_constant__ parameter) {
    if (threadIdx.x < EXPRESS_WORDS) express[threadIdx.x] = load_parameter(parameter.words + threadIdx.x);
    __syncthreads();
    if (run_errand()) return;
    const Batch& batch = record_at<Batch>(0);
    abandon(batch, [&] {
#pragma unroll 1
        for (u32 job = 0, word = sizeof(Batch) / 8; job < batch.jobs; job++, word = record_at<Errand>(word).next)
            poison_result(record_at<Errand>(word).job, nullptr);
    });
}
