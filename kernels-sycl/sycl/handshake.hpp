// The start and the end of a piece, as hal-core's `exec::channel` lays them down.
#pragma once
#include "steps.hpp"

// The first item takes a channel for a job. No other item may be using the piece.
INLINE void open_piece(const Worker& w, Words job, u32 channel) {
    LOCAL Piece& piece = *w.piece;
    job.copy_to<Job>(piece.job);
    piece.channel = channel;
    piece.sequence = 0;
    piece.is_declined = 0;
    if (peek<u32>(piece.batch.arena + prefix::STOPPED)) return w.fail();
    piece.is_shut_out = 0;
    if (piece.job.flags & GATED) enter_gate(w);
    if (piece.job.role == ALONE) return;

    // A session's launches run in order, so the counter needs no atomic update.
    u64 counter = w.channel_at(piece.batch.me), count = peek<u64>(counter);
    piece.sequence = piece.batch.origin + count / 2 + 1;
    poke(counter, count + 1);
    if (count % 2 != 0) report(w, OVERLAP, NOBODY);
}

INLINE void close_piece(const Worker& w) {
    u64 counter = w.channel_at(w.batch().me);
    if (w.job().role != ALONE) poke(counter, peek<u64>(counter) + 1);
    if (w.job().flags & GATED) leave_gate(w);
}

INLINE bool must_scrub(const Worker& w) { return w.job().role != ALONE && w.piece->sequence % (1 << 30) < 2; }

// Zeroes the flags and packets of the half that this piece does not use.
INLINE void scrub(const Worker& w) {
    u32 me = w.batch().me, other = 1 - w.half(), packets = w.job().role == SENDER ? 0 : w.job().packets;
#pragma unroll 1
    for (u32 offset = BLOCK * w.item; offset < w.job().mailboxes; offset += BLOCK * w.items)
        if (offset % channel::MAILBOX >= channel::FLAGS) poke(w.mailbox(me, 0, other) + offset, Block(0));
#pragma unroll 1
    for (u32 offset = BLOCK * w.item; offset < packets; offset += BLOCK * w.items) poke(w.packets(me, other) + offset, Block(0));
}

// Stores this rank's header at its peers.
INLINE void greet(const Worker& w) {
    u64 sequence = w.piece->sequence, offers = w.job().direct.lanes != 0;
#pragma unroll 1
    for (u32 member = w.first_peer() + w.item; member < w.end_of_peers(); member += w.items) {
        if (member == w.batch().me) continue;
        if (w.job().role == SENDER) {
            u64 previous = w.mailbox(w.batch().me, member, 1 - w.half());
            if (!await(w, member, [&] { return is_from(peek<u64>(previous), sequence - 1); })) return;
            acquire();  // The receiver's reads of this half come before our stores to it.
        }
        Words buffers = w.image + (w.job().peers_at + 2 * member);
        u64 input = offers ? buffers[0] : 0, output = offers ? buffers[1] : 0, mailbox = w.outbox(member);
        u64 tops = offers << 16 | output >> 56 << 8 | input >> 56;
        u64 words[HEADER_WORDS] = {w.job().signature[0], w.count_with(member, false), w.job().signature[2], input, output, tops};
#pragma unroll
        for (u32 i = 0; i < HEADER_WORDS; i++) poke<u64>(mailbox + 8 * i, sequence << 56 | content(words[i]));
        release();
    }
}

// Waits for the peers' headers, and notes the buffers that they offer.
INLINE void hear_peers(const Worker& w) {
    if (w.job().role == SENDER) return;
#pragma unroll 1
    for (u32 member = w.first_peer() + w.item; member < w.end_of_peers(); member += w.items) {
        if (member == w.batch().me) continue;
        u64 mailbox = w.inbox(member);
        if (!await(w, member, [&] { return has_header(mailbox, w.piece->sequence); })) return;
        if (!agrees_with(w, member)) return report(w, MISMATCH, member);
        acquire();  // The peer's input is read after its header.
        u64 tops = content(peek<u64>(mailbox + 40));
        if (tops >> 16 == 0) w.piece->is_declined = 1;
#pragma unroll
        for (u32 i = 0; i < 2; i++) w.piece->buffers[member][i] = tops >> 8 * i << 56 | content(peek<u64>(mailbox + 24 + 8 * i));
    }
}
