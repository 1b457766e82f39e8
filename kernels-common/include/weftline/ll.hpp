// The LL kernel, for a few short calls whose pieces have a block and one chunk each, and whose plans only move data between
// the call's buffers and LL slots, or from its input to its output. The host has sorted the places by kind, so that a thread
// seldom has to branch on one.
#pragma once
#include "fast.hpp"

namespace weftline {

// A block's shared memory.
struct LlWorker {
    u64 words[LL_WORDS];
    u64 counter;

    template <typename Record>
    INLINE const Record& at(u32 word) const { return *reinterpret_cast<const Record*>(words + word); }
};

// A thread's share of a transfer: 8 bytes from `at`, and in a deep step the same of the next rows. Buffers are aligned to 8.
struct LlTile {
    alignas(8) LlTransfer transfer;
    const u64* places;
    u32 start;    // Of the chunk in its part.
    u32 at, end;  // In the chunk.

    INLINE u32 input_number() const { return transfer.order & 127; }
    INLINE bool divides() const { return transfer.order >> 7; }
    INLINE bool has(u32 u) const { return at + NARROW_ROW * u < end; }
    INLINE u64 read(u32 u) const { return transfer.input != 0 ? load_word(transfer.input + start, at + NARROW_ROW * u, end) : 0; }
};

// This thread's share of a step's tile. `start` is where the piece's chunk lies in each part.
INLINE LlTile ll_tile(const LlWork* call, LlStep step, u32 number, u32 start, u32 chunk) {
    u32 index = number * (step.tiling >> 10) >> 20, tile = number - index * (step.tiling & 1023);
    const u64* words = reinterpret_cast<const u64*>(call);
    LlTransfer transfer = reinterpret_cast<const LlTransfer*>(words + step.transfers_at)[index];
    u32 at = tile * (step.is_deep ? LL_DEPTH : 1) * NARROW_ROW + 8 * lane();
    return {transfer, words + transfer.places_at, start, at, min(max(transfer.size, start) - start, chunk)};
}

// Waits for the packets of the sources from `first` on. The words of the input and of absent sources stay as they are.
template <u32 BREADTH, u32 DEPTH>
INLINE bool receive(Channel channel, const LlTile& tile, u32 first, u64 (&words)[BREADTH][DEPTH]) {
    u32 left = tile.transfer.sources - first, own = tile.input_number() - first;
    u32 polled = (left < BREADTH ? (1 << left) - 1 : ~0u) ^ (own < BREADTH ? 1 << own : 0);
    u64 base = channel.batch.arena + (channel.ll_shift() + 2 * tile.at), slots[BREADTH];
#pragma unroll
    for (u32 s = 0; s < BREADTH; s++) slots[s] = base + (polled >> s & 1 ? u32(tile.places[first + s]) : 0);
    auto writer = [&](u32 s) { return u32(tile.places[first + s] >> 32); };
    return gather(channel, slots, polled, [&](u32 u) { return tile.has(u); }, writer, words);
}

// Replaces `words`, which hold the input, with the sum of all sources.
template <u32 BREADTH, u32 DEPTH>
INLINE bool add_sources(Channel channel, const LlTile& tile, CommonSum sum, u64 (&words)[DEPTH]) {
    return sum.with_format([&](auto format) {
        Unit<decltype(format)> sums[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) sums[u].start(sum.nothing());
#pragma unroll 1
        for (u32 first = 0; first < tile.transfer.sources; first += BREADTH) {
            u64 terms[BREADTH][DEPTH];
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) terms[i / DEPTH][i % DEPTH] = sum.nothing();
            if (!receive(channel, tile, first, terms)) return false;
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) {
                u32 s = i / DEPTH, u = i % DEPTH;
                sums[u].take(false, first + s == tile.input_number() ? words[u] : terms[s][u], sum.fold);
            }
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) words[u] = sums[u].finish(sum.fold);
        return true;
    });
}

// `first_word` is what `tile.read(0)` gave. False if this thread gave up a wait.
template <u32 DEPTH>
INLINE bool run_ll_tile(Channel channel, const LlTile& tile, u64 first_word) {
    const LlTransfer& transfer = tile.transfer;
    u64 words[1][DEPTH] = {{first_word}};
#pragma unroll
    for (u32 u = 1; u < DEPTH; u++) words[0][u] = tile.read(u);
    if (transfer.sources == 1 && !tile.divides()) {
        if (transfer.input == 0 && !receive(channel, tile, 0, words)) return false;
    } else {
        CommonSum sum(channel.work);
        if (!tile.divides()) sum.fold.divisor = 0;
        bool is_narrow = DEPTH > 1 || transfer.sources == 2;
        if (!(is_narrow ? add_sources<2>(channel, tile, sum, words[0]) : add_sources<8>(channel, tile, sum, words[0]))) return false;
    }

    u32 offset = channel.ll_shift() + 2 * tile.at;
#pragma unroll 1
    for (u32 t = 0; t < transfer.targets; t++) {
        u64 address = tile.places[transfer.sources + t] + offset;
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) gpu::push_pair_if(u == 0 || tile.has(u), address + WIDE_ROW * u, packets_of(words[0][u], channel.tag()));
    }
    gpu::flush_stores();
    if (transfer.output == 0) return true;
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) store_word(transfer.output + tile.start, tile.at + NARROW_ROW * u, tile.end, words[0][u]);
    return true;
}

// False, in every thread, if the block has given up.
INLINE bool ll_piece(LlWorker& worker, u32 block) {
    const LlWork* call = &worker.at<LlWork>(sizeof(Batch) / 8);
    while (block >= call->work.first_worker + call->work.pieces) call = &worker.at<LlWork>(call->next_at);

    const Work& work = call->work;
    Channel channel = Channel::of(worker.at<Batch>(0), work, nullptr, block - work.first_worker);
    u32 chunk = call->chunk, start = (block - work.first_worker) * chunk;
    // The call lists its peers, which leaves out this rank's own slot.
    bool has_peer = my_slot() < call->peers;
    auto slot = [&] { return work.role == COLLECTIVE ? my_slot() + (my_slot() >= channel.batch.me) : 0; };
    LlStep step = call->steps[0];
    LlTile tile = ll_tile(call, step, warp() < step.tiles ? warp() : 0, start, chunk);

    gpu::await_earlier_launches(channel.own ^ tile.transfer.input ^ tile.end ^ tile.at);
    // The first data and the counter are on their way together.
    u64 first_word = warp() < step.tiles ? tile.read(0) : 0;
    if (!open_channel(channel, worker.counter)) return false;
    if (work.role == SENDER && gpu::barrier_any(has_peer && !await_free_half(channel))) return false;
    if (has_peer) send_header(channel, channel.writer_of(slot()), channel.outbox_from(reinterpret_cast<const u64*>(call + 1)[my_slot()]));

    bool failed = false;
#pragma unroll 1
    for (u32 next = 1, number = warp();;) {
        if (number < step.tiles && tile.has(0) && !failed)
            failed = !(step.is_deep ? run_ll_tile<LL_DEPTH>(channel, tile, first_word) : run_ll_tile<1>(channel, tile, first_word));
        number += warps();
        bool ends_step = number >= step.tiles;
        if (ends_step) {
            if (next == call->step_count) break;
            step = call->steps[next++];
            number = warp();
        }
        if (number < step.tiles) {
            tile = ll_tile(call, step, number, start, chunk);
            first_word = tile.read(0);
        }
        // In place, a step may overwrite what the one before it has read, but never what a later one reads.
        if (ends_step) gpu::barrier();
    }

    if (has_peer && work.role != SENDER && !failed) failed = !await_header(channel, slot(), channel.writer_of(slot()));
    return close_channel(channel, failed);
}

INLINE void run_ll(const LlLaunch& launch, LlWorker& worker, u32 block) {
    for (u32 i = gpu::thread_index(); i < LL_WORDS; i += gpu::thread_count()) worker.words[i] = gpu::load_parameter(launch.words + i);
    gpu::barrier();
    if (ll_piece(worker, block)) return;
    const Batch& batch = worker.at<Batch>(0);
    abandon(batch, [&] {
#pragma unroll 1
        for (u32 i = 0, word = sizeof(Batch) / 8; i < batch.work_count; i++, word = worker.at<LlWork>(word).next_at)
            poison_result(worker.at<LlWork>(word).work, nullptr);
    });
}

}  // namespace weftline
