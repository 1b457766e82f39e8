// The steps that move no data: flags, network messages, and a window's counters and gate.
// The whole block calls each after a barrier. Those that wait return false if this thread gave up.
#pragma once
#include "piece.hpp"
#include "watchdog.hpp"

namespace weftline {

INLINE i64 count_at(Turn turn, Chunk chunk) { return i64(chunk.number) * turn.period() + i32(turn.phase()); }

INLINE void signal(const Piece& piece, Step step, const u64* items, Chunk chunk) {
    if (gpu::thread_index() >= step.count()) return;
    Channel channel = piece.channel();
    u64 word = channel.flag_word(count_at({items[0]}, chunk));
    gpu::fence_release();  // Whoever sees a flag sees the block's earlier steps.
#pragma unroll 1
    for (u32 i = gpu::thread_index(); i < step.count(); i += gpu::thread_count()) {
        Flag flag{items[1 + i]};
        if (!piece.skips(flag.guard(), chunk)) gpu::push<u64>(channel.outbox(flag.peer()) + (FLAGS_OFFSET + 8 * flag.index()), word);
    }
    gpu::flush_stores();
}

INLINE bool wait(const Piece& piece, Step step, const u64* items, Chunk chunk) {
    i64 count = count_at({items[0]}, chunk);
    if (count < 0) return true;
#pragma unroll 1
    for (u32 i = gpu::thread_index(); i < step.count(); i += gpu::thread_count()) {
        Flag flag{items[1 + i]};
        if (!piece.skips(flag.guard(), chunk) && !wait_for_flag(piece.channel(), flag.peer(), flag.index(), count)) return false;
    }
    return true;
}

// The first voters post, so that the ring gets the messages in the plan's order.
OUTLINE void post(const Piece& piece, Step step, const u64* items, Chunk chunk) {
    u32 voter = gpu::thread_index();
    if (voter >= gpu::VOTE_WIDTH) return;
    const Work& work = piece.work;
    u64 queue = piece.queue(), own_count = piece.batch.arena + prefix::POSTED + 4 * piece.worker;
    u32 posted = gpu::poll<u32>(own_count);
#pragma unroll 1
    for (u32 first = 0; first < step.count(); first += gpu::VOTE_WIDTH) {
        u32 i = min(first + voter, step.count() - 1);
        Message message{items[2 * i + 1]};
        bool posts = first + voter == i && !(message.guarded() && piece.skips(message.extent(), chunk));
        u32 posting = gpu::warp_vote(posts);
        if (posts) {
            u32 offset = piece.envelope_at({items[2 * i]}, chunk);
            u64 flags = (message.receives() ? ORDER_RECEIVE : 0) | (work.flags & PATIENT ? ORDER_PATIENT : 0) |
                        (work.timeout_ns != 0 ? ORDER_TIMED : 0) | (piece.mirror_for(chunk) != 0 ? ORDER_MIRRORED : 0);
            if (work.flags & LENDS && chunk.position + u64(work.pieces) * chunk.length < work.longest) {
                flags |= ORDER_LENT;
                gpu::push<u64>(queue + offset + envelope::END, work.buffers[INPUT] + (chunk.position << work.element_shift));
            }
            u64 tag = work.tag + piece.channel_number * STREAMS + message.stream();
            u64 count = work.flags & PEER_COUNTS ? piece.span(message.extent()).count : work.signature[1];
            static_assert(envelope::FLAGS == 4 && envelope::PEER == 8 && envelope::TAG == 12, "the order's first words");
            static_assert(envelope::POSITION == envelope::SIZE + 8 && envelope::SEQUENCE == envelope::SIGNATURE + 24, "its pairs");
            gpu::push_pair(queue + offset + envelope::DONE, {flags << 32, message.peer() | tag << 32});
            gpu::push_pair(queue + offset + envelope::SIZE, {piece.size_of(message.extent(), chunk), chunk.position});
            gpu::push_pair(queue + offset + envelope::SIGNATURE, {work.signature[0], count});
            gpu::push_pair(queue + offset + envelope::SIGNATURE + 16, {work.signature[2], piece.sequence});
            u32 entry = (posted + gpu::count_ones(posting & ((1u << voter) - 1))) % RING_ENTRIES;
            gpu::push<u32>(queue + queue::RING + 4 * entry, offset);
        }
        posted += gpu::count_ones(posting);
    }
    gpu::warp_barrier();
    if (voter != 0) return;
    gpu::push<u32>(own_count, posted);
    gpu::fence_release();  // The proxy sees the chunks, the envelopes and the ring before the count.
    gpu::push<u32>(queue + queue::POSTED, posted);
    gpu::flush_stores();
}

OUTLINE bool settle(const Piece& piece, Step step, const u64* items, Chunk chunk) {
#pragma unroll 1
    for (u32 i = gpu::thread_index(); i < step.count(); i += gpu::thread_count()) {
        Message message{items[2 * i + 1]};
        if (message.guarded() && piece.skips(message.extent(), chunk)) continue;
        u64 done = piece.queue() + piece.envelope_at({items[2 * i]}, chunk) + envelope::DONE;
        auto is_done = [&] { return gpu::acquire_if<u32>(done, [](u32 word) { return word != 0; }); };
        if (!wait_for(piece.channel(), NOBODY, is_done)) return false;
    }
    return true;
}

// A put passes its window's gate, as hal-core's `exec::gate` lays down. False, in every thread, if the gate is closed.
OUTLINE bool enter_gate(u64 address) {
    bool is_closed = false;
    if (gpu::thread_index() == 0) {
        gpu::count(address + gate::INSIDE, 1);
        gpu::fence_full();  // Either the owner sees this put inside, or the put sees the gate closed.
        is_closed = gpu::poll<u64>(address + gate::CLOSED) != 0;
    }
    return !gpu::barrier_any(is_closed);
}

OUTLINE void leave_gate(u64 address) {
    barrier_before_release();
    if (gpu::thread_index() != 0) return;
    gpu::fence_release();  // The put has landed before the owner sees the count fall.
    gpu::count(address + gate::INSIDE, ~0ull);
    gpu::flush_stores();
}

// A notify and an await both count their calls in the word at the input.
OUTLINE bool notify_or_await(const Piece& piece, Step step) {
    if (gpu::thread_index() != 0) return true;
    u64 own = piece.work.buffers[INPUT], shared = piece.work.buffers[OUTPUT], calls = gpu::load<u64>(own) + 1;
    gpu::store<u64>(own, calls);
    auto has_come = [&] { return gpu::acquire_if<u64>(shared, [&](u64 count) { return i64(count - calls) >= 0; }); };
    if (step.action() == AWAIT) return wait_for(piece.channel(), step.count(), has_come);
    gpu::fence_release();  // Whoever sees the count sees the stream's earlier work.
    gpu::push<u64>(shared, calls);
    gpu::flush_stores();
    return true;
}

}  // namespace weftline
