// The state of the piece that a block is running, and where its symbolic memory lies.
// The layouts are those of hal-core's `exec::channel`, `exec::queue` and `exec::status`.
#pragma once
#include "access.cuh"

constexpr u32 COUNTER_SIZE = 128;
constexpr u32 MAILBOX_SIZE = 128;
constexpr u32 FLAGS_OFFSET = 64;
constexpr u32 RING_ENTRIES = 1 << 14;
constexpr u32 RING_OFFSET = 128;
constexpr u32 ENVELOPE_SIZE = 64;
constexpr u32 LEAST_MIRRORED = 32 << 10;
constexpr u32 STREAMS = 8;

// The backend's own part of the arena.
constexpr u32 PREFIX_STOPPED = 0;            // A copy that is cheap to read.
constexpr u32 PREFIX_MIRROR = 8;             // The address of the queues' mirror, or 0.
constexpr u32 PREFIX_PRESENT = 16;           // Holds 1, so that the switch can count its members.
constexpr u32 PREFIX_ENDED = 32;             // Counts the blocks of a batch that have ended, and starts over.
constexpr u32 PREFIX_CLAIMED = 36;           // Whether a block has taken on the end of a failed batch.
constexpr u32 PREFIX_DRAWS = 64;             // Shares out a direct transfer.
constexpr u32 PREFIX_POSTED = 128;           // Each queue's count of messages.
constexpr u32 PREFIX_QUEUE_COUNTERS = 2048;  // Each queue's counter, which is like a channel's.

struct Piece {
    Batch batch;
    Job job;
    const u64* image;
    u64 sequence;
    u64 own;     // The channel's address.
    u32 theirs;  // The channel's offset in the peers' arenas.
    u32 number;
    u32 channel;
    u32 worker;
    u32 tag;
    u32 mailboxes_at, packets_at, scratch_at;  // Of this piece's half.
    u32 peers;                                 // The number of mailboxes.
    bool follows;                              // Whether this launch has already run a piece here.
    bool stopped;                              // Whether the piece must not start.
    bool is_absent;                            // Whether the worker has run all its pieces.
};

__shared__ Piece piece;
// Where each member's input and output are, while a direct plan runs.
__shared__ Pair peer_buffers[MAX_MEMBERS];

INLINE u64 sequence_after(u64 origin, u64 counter) { return origin + (counter >> 1) + 1; }
INLINE u32 tag_of(u64 sequence) { return u32(sequence) | 1u << 31; }
INLINE bool scrubs(u64 sequence) { return (sequence & ((1 << 30) - 1)) < 2; }

// Fills in what follows from the batch and the job, which are in place.
INLINE void describe_piece(u32 channel, u64 sequence) {
    const Job& job = piece.job;
    u32 offset = channel * job.channel_stride, half = sequence & 1;
    piece.own = piece.batch.arena + job.own + offset;
    piece.theirs = job.theirs + offset;
    piece.channel = channel;
    piece.peers = job.role == COLLECTIVE ? piece.batch.members : job.role != ALONE;
    piece.sequence = sequence;
    piece.tag = tag_of(sequence);
    piece.mailboxes_at = COUNTER_SIZE + half * job.mailboxes;
    piece.packets_at = COUNTER_SIZE + 2 * job.mailboxes + half * job.packets;
    piece.scratch_at = COUNTER_SIZE + 2 * (job.mailboxes + job.packets) + half * job.scratch;
}

// One chunk of the running piece.
struct Chunk {
    u32 number;
    u32 length;    // Of a whole chunk, in elements.
    u64 position;  // In every part, in elements.
    bool is_one_of_many;
};

struct Span {
    u64 offset, count;
};

INLINE Span span_of(u32 part) {
    const Job& job = piece.job;
    if (job.spans_at != 0) return reinterpret_cast<const Span*>(piece.image + job.spans_at)[part];
    u64 offset = part * job.stride;
    return {offset, offset < job.total ? min(job.total - offset, job.stride) : 0};
}

INLINE u32 bytes_of(u32 part, Chunk chunk) {
    u64 count = span_of(part).count;
    u32 length = chunk.position < count ? min(count - chunk.position, u64(chunk.length)) : 0;
    return length << piece.job.element_shift;
}

INLINE bool skips(u32 guard, Chunk chunk) {
    return guard != NO_PART && chunk.position >= max(span_of(guard).count, 1ull);
}

INLINE u64 channel_of(u32 member) {
    return member == piece.batch.me ? piece.own : piece.image[piece.batch.arenas_at + member] + piece.theirs;
}

// A pair's channel has one mailbox; a collective's has one per member.
INLINE u32 mailbox_offset(u32 writer) {
    return piece.mailboxes_at + (piece.job.role == COLLECTIVE ? writer * MAILBOX_SIZE : 0);
}
INLINE u64 mailbox_from(u32 member) { return piece.own + mailbox_offset(member); }
INLINE u64 mailbox_at(u32 member) { return channel_of(member) + mailbox_offset(piece.batch.me); }
INLINE u32 peer_of_mailbox(u32 mailbox) { return piece.job.role == COLLECTIVE ? mailbox : piece.job.peer; }

INLINE u64 queue_address() { return piece.batch.wire + u64(piece.worker) * piece.batch.queue_size; }

// The mirror of this worker's queue if the chunk belongs there, and otherwise 0.
INLINE u64 mirror_for(Chunk chunk) {
    if (chunk.length << piece.job.element_shift < LEAST_MIRRORED || piece.job.tag == 0) return 0;
    u64 mirror = load_data<u64>(piece.batch.arena + PREFIX_MIRROR);
    return mirror == 0 ? 0 : mirror + u64(piece.worker) * piece.batch.queue_size;
}

INLINE u32 envelope_offset(Place place, Chunk chunk) {
    u32 slot_size = ENVELOPE_SIZE + (((chunk.length << piece.job.element_shift) + 63) & ~63u);
    return RING_OFFSET + 4 * RING_ENTRIES + place.slot(chunk.number) * slot_size;
}

INLINE u64 address_of(Place place, Chunk chunk) {
    const Job& job = piece.job;
    u32 kind = place.kind(), member = place.member();
    if (kind <= OUTPUT) {
        u64 base = kind == INPUT ? job.input : job.output;
        if (member != NOBODY) base = kind == INPUT ? peer_buffers[member].low : peer_buffers[member].high;
        u64 offset = place.part() == NO_PART ? 0 : span_of(place.part()).offset;
        return base + ((offset + chunk.position) << job.element_shift);
    }
    if (kind == WIRE) {
        u64 mirror = mirror_for(chunk);
        return (mirror != 0 ? mirror : queue_address()) + envelope_offset(place, chunk) + ENVELOPE_SIZE;
    }
    u32 offset = place.slot(chunk.number) * (chunk.length << job.element_shift);
    if (kind == PACKETS_IN) return piece.own + piece.packets_at + 2 * offset;
    if (HAS_SWITCH && kind == SWITCH) return piece.batch.multicast + (piece.own - piece.batch.arena) + piece.scratch_at + offset;
    return channel_of(member) + (kind == SCRATCH ? piece.scratch_at + offset : piece.packets_at + 2 * offset);
}
