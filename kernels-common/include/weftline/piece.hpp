// The piece that the interpreter is running, and where its plan's symbolic memory lies.
#pragma once
#include "channel.hpp"

namespace weftline {

// One chunk of the running piece.
struct Chunk {
    u32 number;
    u32 length;    // Of a whole chunk, in elements.
    u64 position;  // In every part, in elements.
    bool is_one_of_many;
};

// It lies in the block's shared memory, with copies of the records, so that reading a field takes no pointer.
struct Piece {
    Batch batch;
    Work work;
    const u64* image;
    u64 sequence, own;
    u32 number, channel_number, offset;
    u32 worker;  // The block's number in its batch.
    // Each peer's input and output, while a direct plan runs. In pooled work, the receiver's input is instead the
    // offset of the scratch in its arena.
    u64 peer_buffers[MAX_LOCAL_RANKS][2];

    INLINE Channel channel() const { return {batch, work, image, offset, own, sequence}; }
    INLINE Span span(u32 part) const { return span_of(work, image, part); }

    // An entry of the buffer table.
    INLINE u64 buffer(u32 index) const { return index <= OUTPUT ? work.buffers[index] : image[work.more_buffers_at + index - (OUTPUT + 1)]; }

    // The size of a chunk of `part`, in bytes.
    INLINE u32 size_of(u32 part, Chunk chunk) const {
        u64 count = span(part).count;
        u32 length = chunk.position < count ? min(count - chunk.position, u64(chunk.length)) : 0;
        return length << work.element_shift;
    }

    // Whether a flag or a message that the part `guard` guards is left out.
    INLINE bool skips(u32 guard, Chunk chunk) const { return guard != NO_PART && chunk.position >= max(span(guard).count, 1ull); }

    // This worker's queue to the network proxy. hal-core's `exec::queue` has the layout.
    INLINE u64 queue() const { return batch.queues + u64(worker) * batch.queue_size; }

    // The mirror of the queue if the chunk belongs there, and otherwise 0.
    INLINE u64 mirror_for(Chunk chunk) const {
        if (chunk.length << work.element_shift < LEAST_MIRRORED || work.tag == 0) return 0;
        u64 mirror = gpu::load<u64>(batch.arena + prefix::MIRROR);
        return mirror == 0 ? 0 : mirror + u64(worker) * batch.queue_size;
    }

    static INLINE u32 slot_of(Place place, Chunk chunk) {
        return place.base() + ((chunk.number * place.period() + place.phase()) & place.mask());
    }

    // Where the envelope of a staging slot is in the queue.
    INLINE u32 envelope_at(Place place, Chunk chunk) const {
        u32 room = ((chunk.length << work.element_shift) + 63) & ~63u;
        return queue::END + slot_of(place, chunk) * (envelope::END + room);
    }

    INLINE u64 address_of(Place place, Chunk chunk) const {
        u32 kind = place.kind(), owner = place.local_rank();
        if (kind == BUFFER || (HAS_MULTICAST && kind == MULTICAST_BUFFER)) {
            u64 base = owner == NOBODY ? buffer(place.buffer()) : peer_buffers[owner][place.buffer()];
            if (HAS_MULTICAST && kind == MULTICAST_BUFFER) base = image[work.peers_at + 2 + place.buffer()];
            u64 offset = place.part() == NO_PART ? 0 : span(place.part()).offset;
            return base + ((offset + chunk.position) << work.element_shift);
        }
        if (kind == STAGING) {
            u64 mirror = mirror_for(chunk);
            return (mirror != 0 ? mirror : queue()) + (envelope_at(place, chunk) + envelope::END);
        }
        Channel at = channel();
        u32 offset = slot_of(place, chunk) * (chunk.length << work.element_shift);
        if (work.flags & POOLED) return image[batch.arenas_at + owner] + peer_buffers[owner][INPUT] + offset;
        offset = kind == LL_SOURCE || kind == LL_TARGET ? at.ll_at(at.half()) + 2 * offset : at.scratch_at(at.half()) + offset;
        if (HAS_MULTICAST && kind == MULTICAST) return batch.multicast + (at.own - batch.arena) + offset;
        return at.at(kind == LL_SOURCE ? batch.me : owner) + offset;
    }
};

}  // namespace weftline
