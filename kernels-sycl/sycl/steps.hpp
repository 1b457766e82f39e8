// The steps that move no data: flags, network messages, and windows' counters and gates. Each follows a barrier.
#pragma once
#include "watch.hpp"

// Raises the step's flags, or waits for them.
INLINE void run_flags(const Worker& w, Step step, Words words, Chunk chunk) {
    i64 count = Turn{words[0]}.at(chunk.number);
    u64 level = u64(w.tag()) << 32 | u32(count + 1);
#pragma unroll 1
    for (u32 i = w.item; i < step.count(); i += w.items) {
        Flag flag{words[1 + i]};
        if (w.is_skipped(flag.guard(), chunk)) continue;
        u32 offset = channel::FLAGS + 8 * flag.index();
        if (step.action() == SIGNAL) {
            poke(w.outbox(flag.member()) + offset, level);
            release();
        } else if (count >= 0) {
            u64 address = w.inbox(flag.member()) + offset;
            // Counts stay below 2^31, so only this piece's flags lie that near above the level.
            if (!await(w, flag.member(), [&] { return (peek<u64>(address) - level) >> 31 == 0; })) return;
            acquire();
        }
    }
}

INLINE bool is_left_out(const Worker& w, Message message, Chunk chunk) {
    return message.guarded() && w.is_skipped(message.extent(), chunk);
}

// One item posts, which keeps the ring in the plan's order.
INLINE void post(const Worker& w, Step step, Words words, Chunk chunk) {
    if (w.item != 0) return;
    u64 base = w.own_queue(), counter = w.batch().arena + prefix::POSTED + 4 * w.piece->worker;
    u32 posted = peek<u32>(counter);
#pragma unroll 1
    for (u32 i = 0; i < step.count(); i++) {
        Message message{words[2 * i + 1]};
        if (is_left_out(w, message, chunk)) continue;
        u32 offset = w.envelope(Place{words[2 * i]}, chunk), order = u32(message.receives()) | (w.job().flags & PATIENT ? 2 : 0);
        u32 tag = w.job().tag + queue::STREAMS * w.piece->channel + message.stream();
        u64 envelope = base + offset;
        poke(envelope, Block{0, order, message.peer(), tag});
        poke<u64>(envelope + 16, w.size_of(message.extent(), chunk));
        poke<u64>(envelope + 24, chunk.position);
        poke<u64>(envelope + 32, w.job().signature[0]);
        poke<u64>(envelope + 40, w.job().flags & PEER_COUNTS ? w.count_of(message.extent()) : w.job().signature[1]);
        poke<u64>(envelope + 48, w.job().signature[2]);
        poke<u64>(envelope + 56, w.piece->sequence);
        poke(base + queue::RING + 4 * (posted++ % queue::ENTRIES), offset);
    }
    poke(counter, posted);
    release();  // The engine sees the envelopes and the ring before the count.
    poke(base, posted);
    release();
}

INLINE void settle(const Worker& w, Step step, Words words, Chunk chunk) {
#pragma unroll 1
    for (u32 i = w.item; i < step.count(); i += w.items) {
        if (is_left_out(w, Message{words[2 * i + 1]}, chunk)) continue;
        u64 done = w.own_queue() + w.envelope(Place{words[2 * i]}, chunk);
        if (!await(w, NOBODY, [&] { return peek<u32>(done) != 0; })) return;
        acquire();
    }
}

// Notify and await. The word at the input counts this rank's calls, and the one at the output the signals.
INLINE void run_counter(const Worker& w, Step step) {
    if (w.item != 0) return;
    u64 calls = peek<u64>(w.job().input) + 1, signals = w.job().output;
    poke(w.job().input, calls);
    if (step.action() == NOTIFY) {
        poke(signals, calls);
    } else if (await(w, step.count(), [&] { return i64(peek<u64>(signals) - calls) >= 0; })) {
        acquire();
    }
}

// A put passes its window's gate, as hal-core's `exec::gate` lays down. The first item calls these two.
INLINE void enter_gate(const Worker& w) {
    counter<u64>(w.job().scalar + 8).fetch_add(1);
    // A host closes the gate and then reads the count, so it must see the count before this put reads the gate.
    release();
    refresh();
    acquire();
    w.piece->is_shut_out = peek<u64>(w.job().scalar) != 0;
}

INLINE void leave_gate(const Worker& w) {
    counter<u64>(w.job().scalar + 8).fetch_sub(1);
    release();
}
