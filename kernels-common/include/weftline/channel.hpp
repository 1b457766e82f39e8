// A handle to one piece's channel, and the header that opens the piece. hal-core's `exec::channel` has the layout.
#pragma once
#include "access.hpp"

namespace weftline {

struct Span {
    u64 offset, count;
};

// All that the handshake and the watchdog know of a piece. It is cheap to make, and is passed by value.
struct Channel {
    const Batch& batch;
    const Work& work;
    const u64* image;  // Null where the caller has the peers' addresses, and the work has no tables.
    u32 offset;        // The channel's distance from channel 0.
    u64 own;           // Its address in this rank's arena.
    u64 sequence;

    // Channel `number` of the work, before a piece has claimed it.
    static INLINE Channel of(const Batch& batch, const Work& work, const u64* image, u32 number) {
        u32 offset = number * work.channel_stride;
        return {batch, work, image, offset, batch.arena + (work.own + offset), 0};
    }

    INLINE u32 half() const { return sequence & 1; }
    INLINE u32 tag() const { return u32(sequence) | TAG_BIT; }

    // The channel's address at any local rank.
    INLINE u64 at(u32 local_rank) const {
        return local_rank == batch.me ? own : image[batch.arenas_at + local_rank] + (work.theirs + offset);
    }

    // Where the areas of a half start in the channel.
    INLINE u32 mailboxes_at(u32 half) const { return COUNTER_SIZE + half * work.mailboxes; }
    INLINE u32 ll_at(u32 half) const { return mailboxes_at(2) + half * work.ll; }
    INLINE u32 scratch_at(u32 half) const { return ll_at(2) + half * work.scratch; }

    // A collective's channel has a mailbox slot for each local rank, and a pair's channel has one.
    INLINE u32 slots() const { return work.role == COLLECTIVE ? batch.local_ranks : work.role != ALONE; }
    INLINE u32 slot_of(u32 writer) const { return work.role == COLLECTIVE ? writer : 0; }
    INLINE u32 writer_of(u32 slot) const { return work.role == COLLECTIVE ? slot : work.peer; }

    // The mailbox that a peer fills here, and the one that this rank fills at a peer.
    INLINE u64 inbox(u32 slot) const { return own + (mailboxes_at(half()) + slot * MAILBOX_SIZE); }
    INLINE u64 outbox(u32 peer) const { return at(peer) + (mailboxes_at(half()) + slot_of(batch.me) * MAILBOX_SIZE); }

    // For addresses that the host has worked out for channel 0 and half 0: a mailbox, and how far an LL slot moves.
    INLINE u64 outbox_from(u64 first) const { return first + (offset + half() * work.mailboxes); }
    INLINE u32 ll_shift() const { return offset + half() * work.ll; }

    // The count in the header that goes to `peer`, or in the one that must come from there.
    INLINE u64 count_with(u32 peer, bool incoming) const {
        return image != nullptr && work.flags & PEER_COUNTS ? image[work.peers_at + 2 * peer + incoming] : work.signature[1];
    }

    // The word of a flag that has reached `count`.
    INLINE u64 flag_word(u32 count) const { return u64(tag()) << 32 | (count + 1); }
    INLINE bool has_reached(u64 word, u32 count) const { return u32(word >> 32) == tag() && u32(word) > count; }
};

// In a piece's own copy of its work, this says that `stride` and `total` are the addresses of the offsets and the counts.
constexpr u32 SPANS_IN_MEMORY = ~0u;

// Where a part lies in the call's buffers, in elements.
INLINE Span span_of(const Work& work, const u64* image, u32 part) {
    if (work.spans_at != 0) {
        if (is_rare(work.spans_at == SPANS_IN_MEMORY)) return {gpu::load<u64>(work.stride + 8 * part), gpu::load<u64>(work.total + 8 * part)};
        return {image[work.spans_at + 2 * part], image[work.spans_at + 2 * part + 1]};
    }
    u64 offset = part * work.stride;
    return {offset, offset < work.total ? min(work.total - offset, work.stride) : 0};
}

// Six words, each under the low byte of the sequence number, so that they may land in any order.
struct Header {
    Pair words[3];

    static INLINE Header poll(u64 mailbox) {
        return {{gpu::poll_pair(mailbox), gpu::poll_pair(mailbox + 16), gpu::poll_pair(mailbox + 32)}};
    }

    static INLINE bool is_word_of(u64 word, u64 sequence) { return u8(word >> 56) == u8(sequence); }

    INLINE bool is_of(u64 sequence) const {
        u64 top = sequence << 56, differs = 0;
#pragma unroll
        for (u32 i = 0; i < 3; i++) differs |= (words[i].low ^ top) | (words[i].high ^ top);
        return differs >> 56 == 0;
    }

    INLINE bool shows(u64 kinds, u64 count, u64 digest) const {
        return (((words[0].low ^ kinds) | (words[0].high ^ count) | (words[1].low ^ digest)) & WORD_MASK) == 0;
    }

    // A rank takes back its buffers by replacing the count with one that no call has.
    INLINE bool is_withdrawn() const { return (words[0].high & WORD_MASK) == WORD_MASK; }

    // Whether the peer offers a direct plan, and its buffers for that.
    INLINE bool offers() const { return bits<16, 1>(words[2].high); }
    INLINE u64 input() const { return (words[1].high & WORD_MASK) | words[2].high << 56; }
    INLINE u64 output() const { return (words[2].low & WORD_MASK) | words[2].high >> 8 << 56; }
};

}  // namespace weftline
