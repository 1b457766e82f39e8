// The steps that move no data: flags, network messages, and windows' counters and gates.
// Each is called by the whole block after a barrier, and returns false if this thread gave up a wait.
#pragma once
#include "watch.cuh"

INLINE void signal(Step step, const u64* items, Chunk chunk) {
    if (threadIdx.x >= step.count()) return;
    u64 value = u64(piece.tag) << 32 | u32(Turn{items[0]}.at(chunk.number) + 1);
    fence_system();  // Whoever sees a flag sees the block's earlier steps.
#pragma unroll 1
    for (u32 i = threadIdx.x; i < step.count(); i += THREADS) {
        Flag flag{items[1 + i]};
        if (!skips(flag.guard(), chunk)) push64(mailbox_at(flag.member()) + FLAGS_OFFSET + 8 * flag.index(), value);
    }
}

INLINE bool wait(Step step, const u64* items, Chunk chunk) {
    i64 count = Turn{items[0]}.at(chunk.number);
    if (count < 0) return true;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < step.count(); i += THREADS) {
        Flag flag{items[1 + i]};
        if (skips(flag.guard(), chunk)) continue;
        u64 address = mailbox_from(flag.member()) + FLAGS_OFFSET + 8 * flag.index();
        u32 tag = piece.tag;
        auto raised = [&] {
            u64 value = acquire64(address);
            return u32(value >> 32) == tag && u32(value) > u32(count);
        };
        if (!wait_for(flag.member(), raised)) return false;
    }
    return true;
}

// One warp posts, so that the ring gets the messages in the plan's order.
OUTLINE void post(Step step, const u64* items, Chunk chunk) {
    if (threadIdx.x >= 32) return;
    const Job& job = piece.job;
    u64 queue = queue_address(), private_count = piece.batch.arena + PREFIX_POSTED + 4 * piece.worker;
    u32 posted = poll32(private_count);
#pragma unroll 1
    for (u32 first = 0; first < step.count(); first += 32) {
        u32 i = min(first + threadIdx.x, step.count() - 1);
        Message message{items[2 * i + 1]};
        bool posts = first + threadIdx.x == i && !(message.guarded() && skips(message.extent(), chunk));
        u32 posting = __ballot_sync(~0u, posts);
        if (posts) {
            u32 offset = envelope_offset(Place{items[2 * i]}, chunk);
            u64 flags = message.receives() | (job.flags & PATIENT ? 2 : 0) | (mirror_for(chunk) != 0 ? 4 : 0);
            u64 tag = job.tag + piece.channel * STREAMS + message.stream();
            u64 count = job.flags & PEER_COUNTS ? span_of(message.extent()).count : job.signature[1];
            push_pair(queue + offset, {flags << 32, message.peer() | tag << 32});
            push_pair(queue + offset + 16, {bytes_of(message.extent(), chunk), chunk.position});
            push_pair(queue + offset + 32, {job.signature[0], count});
            push_pair(queue + offset + 48, {job.signature[2], piece.sequence});
            u32 entry = (posted + __popc(posting & ((1u << threadIdx.x) - 1))) % RING_ENTRIES;
            push32(queue + RING_OFFSET + 4 * entry, offset);
        }
        posted += __popc(posting);
    }
    __syncwarp();
    if (threadIdx.x != 0) return;
    push32(private_count, posted);
    fence_system();  // The engine sees the chunks, the envelopes and the ring before the count.
    push32(queue, posted);
}

OUTLINE bool settle(Step step, const u64* items, Chunk chunk) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < step.count(); i += THREADS) {
        Message message{items[2 * i + 1]};
        if (message.guarded() && skips(message.extent(), chunk)) continue;
        u64 done = queue_address() + envelope_offset(Place{items[2 * i]}, chunk);
        if (!wait_for(NOBODY, [&] { return acquire32(done) != 0; })) return false;
    }
    return true;
}

// A put passes its window's gate, as hal-core's `exec::gate` lays down. False, in every thread, if that is closed.
OUTLINE bool enter_gate() {
    bool is_closed = false;
    if (threadIdx.x == 0) {
        count_up(piece.job.scalar + 8);
        fence_fully();
        is_closed = acquire64(piece.job.scalar) != 0;
    }
    return !__syncthreads_or(is_closed);
}

OUTLINE void leave_gate() {
    __syncthreads();
    if (threadIdx.x != 0) return;
    fence_system();  // The put has landed before the owner sees the count fall.
    count_down(piece.job.scalar + 8);
}

// Notify and await both count their calls in the word at the input.
OUTLINE bool count_call(Step step) {
    if (threadIdx.x != 0) return true;
    const Job& job = piece.job;
    u64 calls = load_data<u64>(job.input) + 1;
    store_data<u64>(job.input, calls);
    if (step.action() == AWAIT) return wait_for(step.count(), [&] { return i64(acquire64(job.output) - calls) >= 0; });
    fence_system();  // Whoever sees the count sees the stream's earlier work.
    push64(job.output, calls);
    return true;
}
