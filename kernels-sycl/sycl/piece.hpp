// What a work-group knows of the piece that it runs, and where that piece's symbolic memory lies.
// The layouts are those of hal-core's `exec::channel`, `exec::queue` and `exec::status`.
#pragma once
#include "access.hpp"

namespace channel {
constexpr u32 COUNTER = 128, MAILBOX = 128, FLAGS = 64;
}
namespace queue {
constexpr u32 RING = 128, ENTRIES = 1 << 14, ENVELOPE = 64, STREAMS = 8;
}
namespace status {
constexpr u32 HALT = 0, CAUSE = 4, PEER = 8, SEQUENCE = 16, OURS = 24, THEIRS = 48, GONE = 72;
constexpr u32 STALL = GONE + 4 * MAX_MEMBERS, HOLD = STALL + 24;
}
// The backend's own part of an arena: whether work has stopped, how many of a batch's work-groups have ended, and each
// queue's count of messages.
namespace prefix {
constexpr u32 STOPPED = 0, ENDED = 32, POSTED = 128;
}

// The start of the launch image is copied to local memory. Any rest is read where it lies, in the host's.
constexpr u32 CACHED_WORDS = 2048;

// The image from some word on. A generic pointer would do, but the compiler would take all that is read through it
// to differ between work-items, and run out of registers.
struct Words {
    const LOCAL u64* cached;
    const GLOBAL u64* whole;
    u32 first;

    INLINE u64 operator[](u32 i) const { return first + i < CACHED_WORDS ? cached[first + i] : whole[first + i]; }
    INLINE Words operator+(u32 count) const { return {cached, whole, first + count}; }

    template <typename Record>
    INLINE void copy_to(LOCAL Record& record) const {
#pragma unroll 1
        for (u32 i = 0; i < sizeof(Record) / 8; i++) reinterpret_cast<LOCAL u64*>(&record)[i] = (*this)[i];
    }

    // The field at `offset` in a record that starts here.
    template <typename Field>
    INLINE u32 field(u32 offset) const {
        return Field((*this)[offset / 8] >> offset % 8 * 8);
    }
};

#define FIELD(words, Record, name) (words).field<decltype(Record::name)>(offsetof(Record, name))

// One chunk of a piece. Its position and length are in elements.
struct Chunk {
    u64 position;
    u32 number, length;
};

// It lies in local memory. The first work-item writes it between pieces.
struct Piece {
    Batch batch;
    Job job;
    u64 sequence;
    u32 worker, channel;
    // Whether a peer has offered no buffers.
    u32 is_declined;
    // What the first item has found out for all: that a put's gate is closed, and that the work-group ends a failed batch.
    u32 is_shut_out, ends_failure;
    // Each member's input and output, if it has offered them.
    u64 buffers[MAX_MEMBERS][2];
};

// A work-item's view of the piece.
struct View {
    LOCAL Piece* piece;
    Words image;

    INLINE const LOCAL Batch& batch() const { return piece->batch; }
    INLINE const LOCAL Job& job() const { return piece->job; }
    INLINE Words job_at(u32 index) const { return image + (batch().jobs_at + index * sizeof(Job) / 8); }
    INLINE u32 half() const { return piece->sequence & 1; }
    INLINE u32 tag() const { return u32(piece->sequence) | 0x80000000; }

    // The members that the piece shakes hands with are those of this range, less this rank.
    INLINE u32 first_peer() const { return job().role == COLLECTIVE ? 0 : job().peer; }
    INLINE u32 end_of_peers() const { return job().role == COLLECTIVE ? batch().members : job().peer + (job().role != ALONE); }

    // The signature's count, as this rank shows it to `member` or expects to be shown it.
    INLINE u64 count_with(u32 member, bool is_expected) const {
        return job().flags & PEER_COUNTS ? image[job().peers_at + 2 * member + is_expected] : job().signature[1];
    }

    INLINE u64 offset_of(u32 part) const { return job().spans_at ? image[job().spans_at + 2 * part] : part * job().stride; }
    INLINE u64 count_of(u32 part) const {
        if (job().spans_at) return image[job().spans_at + 2 * part + 1];
        u64 start = part * job().stride, end = start + job().stride;
        return end <= job().total ? job().stride : start < job().total ? job().total - start : 0;
    }
    INLINE u32 size_of(u32 part, Chunk chunk) const {
        i64 rest = count_of(part) - chunk.position;
        return (rest <= 0 ? 0 : rest < chunk.length ? u32(rest) : chunk.length) << job().element_shift;
    }
    INLINE bool is_skipped(u32 guard, Chunk chunk) const {
        return guard != NO_PART && chunk.position != 0 && chunk.position >= count_of(guard);
    }

    INLINE u64 channel_at(u32 member) const {
        u64 start = member == batch().me ? batch().arena + job().own : image[batch().arenas_at + member] + job().theirs;
        return start + piece->channel * job().channel_stride;
    }
    INLINE u64 mailbox(u32 reader, u32 writer, u32 half) const {
        u32 seat = job().role == COLLECTIVE ? writer : 0;
        return channel_at(reader) + channel::COUNTER + half * job().mailboxes + seat * channel::MAILBOX;
    }
    INLINE u64 inbox(u32 member) const { return mailbox(batch().me, member, half()); }
    INLINE u64 outbox(u32 member) const { return mailbox(member, batch().me, half()); }
    INLINE u64 packets(u32 owner, u32 half) const {
        return channel_at(owner) + channel::COUNTER + 2 * job().mailboxes + half * job().packets;
    }

    INLINE u64 own_queue() const { return batch().wire + u64(piece->worker) * batch().queue_size; }
    // Where a wire slot's envelope is in the queue.
    INLINE u32 envelope(Place place, Chunk chunk) const {
        u32 lines = ((chunk.length << job().element_shift) + 63) / 64;
        return queue::RING + 4 * queue::ENTRIES + place.slot(chunk.number) * (queue::ENVELOPE + 64 * lines);
    }

    INLINE u64 locate(Place place, Chunk chunk) const {
        u32 kind = place.kind(), member = place.member(), shift = job().element_shift;
        if (kind == INPUT || kind == OUTPUT) {
            u64 buffer = member != NOBODY ? piece->buffers[member][kind] : kind == INPUT ? job().input : job().output;
            return buffer + (chunk.position + (place.part() == NO_PART ? 0 : offset_of(place.part())) << shift);
        }
        if (kind == WIRE) return own_queue() + envelope(place, chunk) + queue::ENVELOPE;
        u32 start = place.slot(chunk.number) * (chunk.length << shift);
        // Scratch follows the second half of the packets.
        if (kind == SCRATCH) return packets(member, 2) + half() * job().scratch + start;
        return packets(kind == PACKETS_IN ? batch().me : member, half()) + 2 * start;
    }
};
