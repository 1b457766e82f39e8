// The move step. The items resolve its places to addresses, meet, and then take the blocks of its transfers in turn.
#pragma once
#include "arithmetic.hpp"
#include "watch.hpp"

INLINE void resolve(const Worker& w, Step step, Words words, Chunk chunk) {
#pragma unroll 1
    for (u32 i = w.item; i < step.places(); i += w.items) {
        Place place{words[step.count() + i]};
        w.outgoing().addresses[i] = w.locate(place, chunk);
        w.outgoing().kinds[i] = u16(place.word);
    }
}

// One transfer of a resolved step.
struct Mover {
    const LOCAL u64* addresses;
    const LOCAL u16* kinds;
    u32 sources, places, size;
    u32 op;
    u32 divisor;  // 0 unless the transfer gives a mean.
    u64 factor;
    bool has_weights;
    Words weights;

    INLINE Place place(u32 i) const { return Place{kinds[i]}; }
    INLINE u32 length(u32 offset) const { return size - offset < BLOCK ? size - offset : BLOCK; }
    INLINE bool scales(u32 i) const { return op == PREMULSUM && place(i).kind() == INPUT; }

    INLINE Block read(u32 i, u32 offset) const {
        if (place(i).kind() == PACKETS_IN) return load_packets(addresses[i] + 2 * offset);
        return load(addresses[i] + offset, length(offset));
    }

    INLINE void write(u32 offset, Block data, u32 tag) const {
#pragma unroll 1
        for (u32 i = sources; i < places; i++) {
            if (place(i).kind() == PACKETS_OUT) store_packets(addresses[i] + 2 * offset, data, tag);
            else store(addresses[i] + offset, length(offset), data);
        }
    }

    template <typename Format>
    INLINE Block reduce(Format format, u32 offset) const {
        Elements<Format> result(format, Block(0));
#pragma unroll 1
        for (u32 i = 0; i < sources; i++) {
            Elements<Format> next(format, read(i, offset));
            if (scales(i)) next.scale(format, factor);
            if (has_weights) next.weigh(weights[i]);
            if (i == 0) result = next;
            else result.fold(format, op, next);
        }
        if (divisor != 0) result.divide(format, divisor);
        return result.encode(format);
    }

    INLINE Block reduce_as(u32 type, u32 offset) const {
        switch (type) {
            case F32: return reduce(Binary32(), offset);
            case BF16: return reduce(BFloat16(), offset);
            case F16: return reduce(Binary16(), offset);
            case F64: return reduce(Binary64(), offset);
            case I8: case U8: return reduce(Whole<u32, 8>(type == I8), offset);
            case I32: case U32: return reduce(Whole<u32, 32>(type == I32), offset);
            case I64: case U64: return reduce(Whole<u64, 64>(type == I64), offset);
            default: return reduce(ByteFloat(type == F8E4M3), offset);
        }
    }

    // A copy has nothing to compute while a load crosses a link, so it keeps several in flight, where all addresses
    // allow it. Returns the offset at which this item goes on.
    INLINE u32 copy_deeply(u32 offset, u32 stride) const {
        constexpr u32 DEPTH = 4;
#pragma unroll 1
        for (u32 i = 0; i < places; i++)
            if (addresses[i] % BLOCK != 0) return offset;
#pragma unroll 1
        for (; offset + (DEPTH - 1) * stride + BLOCK <= size; offset += DEPTH * stride) {
            Block data[DEPTH];
#pragma unroll
            for (u32 d = 0; d < DEPTH; d++) data[d] = at<Block>(addresses[0] + offset + d * stride);
#pragma unroll 1
            for (u32 i = 1; i < places; i++) {
#pragma unroll
                for (u32 d = 0; d < DEPTH; d++) at<Block>(addresses[i] + offset + d * stride) = data[d];
            }
        }
        return offset;
    }

    INLINE bool await_packets(const Worker& w, u32 offset, u32 tag) const {
#pragma unroll 1
        for (u32 i = 0; i < sources; i++) {
            if (place(i).kind() != PACKETS_IN) continue;
            u64 address = addresses[i] + 2 * offset;
            if (!await(w, place(i).member(), [&] { return have_landed(address, tag); })) return false;
        }
        return true;
    }
};

INLINE u64 factor_of(const Worker& w) {
    if (!(w.job().flags & SCALAR_IN_MEMORY)) return w.job().scalar;
    Block element = load(w.job().scalar, 1 << w.job().element_shift);
    return element.x | u64(element.y) << 32;
}

INLINE void run_transfers(const Worker& w, Step step, Words words, Chunk chunk) {
    // Each transfer starts at the sub-group after the last one's end, so that short ones run side by side.
    u32 type = bits<8, 8>(w.job().signature[0]), op = bits<16, 8>(w.job().signature[0]);
    u32 turn = w.item, stride = BLOCK * w.items, tag = w.tag();
    u64 factor = op == PREMULSUM ? factor_of(w) : 0;
#pragma unroll 1
    for (u32 t = 0; t < step.count(); t++) {
        Transfer transfer{words[t]};
        Words weights = words + (step.count() + step.places() + transfer.first_place());
        bool has_weights = step.has_weights() && weights[0] != 0;
        Mover mover{w.incoming().addresses + transfer.first_place(),
                    w.incoming().kinds + transfer.first_place(),
                    transfer.sources(),
                    transfer.sources() + transfer.targets(),
                    w.size_of(transfer.extent(), chunk),
                    op,
                    has_weights ? u32(weights[transfer.sources()]) : op == AVERAGE && transfer.finishes() ? w.job().ranks : 0,
                    factor,
                    has_weights,
                    weights};
        bool copies = mover.sources == 1 && mover.divisor == 0 && !mover.scales(0);
        u32 offset = BLOCK * turn;
        if (copies && !step.has_packets()) offset = mover.copy_deeply(offset, stride);
#pragma unroll 1
        for (; offset < mover.size; offset += stride) {
            if (step.has_packets() && !mover.await_packets(w, offset, tag)) return;
            mover.write(offset, copies ? mover.read(0, offset) : mover.reduce_as(type, offset), tag);
        }
        // The number of items is a power of two.
        turn = turn - (mover.size + BLOCK * LANES - 1) / (BLOCK * LANES) * LANES & w.items - 1;
    }
    if (step.has_packets()) release();  // Packets need no order, but must not linger in a cache.
}
