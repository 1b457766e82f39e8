// The move step. Threads first resolve its places to addresses; then each warp takes tiles of its transfers.
//
// A step whose addresses are all multiples of 16 is wide, and moves 16 bytes in each access. LL packets, pre-multiplied
// inputs, odd addresses and tails are narrow, and go 8 bytes at a time.
#pragma once
#include "any_format.hpp"
#include "transfer.hpp"

namespace weftline {

INLINE void copy_wide(const Tiles& tiles) {
    for (u32 at = tiles.start + 16 * lane(); at < tiles.end; at += warps() * WIDE_ROW * gpu::COPY_DEPTH) {
        Pair data[gpu::COPY_DEPTH] = {};
        load_wide(tiles.source(0), at, tiles.end, data);
        store_wide(tiles, at, data);
    }
}

// The sources that a thread reads at once. Bytes need many accumulators, and 64-bit arithmetic many temporaries, which
// leaves fewer registers.
template <typename Format>
constexpr u32 BREADTH_OF = Format::BITS == 8 ? 1 : Format::BITS == 64 ? (gpu::BREADTH + 1) / 2 : gpu::BREADTH;

template <typename Format>
INLINE void fold_wide(const Tiles& tiles, Fold fold) {
    constexpr u32 BREADTH = BREADTH_OF<Format>, DEPTH = gpu::FOLD_DEPTH;
    for (u32 at = tiles.start + 16 * lane(); at < tiles.end; at += warps() * WIDE_ROW * DEPTH) {
        Unit<Format> sums[DEPTH][2] = {};
#pragma unroll 1
        for (u32 first = 0; first < tiles.sources; first += BREADTH) {
            Pair data[BREADTH][DEPTH] = {};
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++)
                if (first + s < tiles.sources) load_wide(tiles.source(first + s), at, tiles.end, data[s]);
            // A fold writes little, so only its loads' latency bounds it, and registers hold too few of those.
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++)
                if (first + s < tiles.sources) prefetch_wide<DEPTH>(tiles.source(first + s), at, tiles.end);
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++) {
                if (first + s >= tiles.sources) break;
                u32 weight = Format::KEEPS_MEANS ? tiles.weight(first + s) : 0;
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) {
                    sums[u][0].take(s == 0 && first == 0, data[s][u].low, fold, weight);
                    sums[u][1].take(s == 0 && first == 0, data[s][u].high, fold, weight);
                }
            }
        }
        Pair results[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) results[u] = {sums[u][0].finish(fold), sums[u][1].finish(fold)};
        store_wide(tiles, at, results);
    }
}

// The sum of two sources, which is all that rings and two ranks do. It needs no accumulators that last, and so has room
// for more accesses in flight.
template <typename Format>
INLINE void add_wide(const Tiles& tiles, Fold fold) {
    fold.op = SUM;
    auto sum = [&](u64 a, u64 b) {
        Unit<Format> unit;
        unit.take(true, a, fold);
        unit.take(false, b, fold);
        return unit.finish(fold);
    };
    for (u32 at = tiles.start + 16 * lane(); at < tiles.end; at += warps() * WIDE_ROW * gpu::ADD_DEPTH) {
        Pair a[gpu::ADD_DEPTH] = {}, b[gpu::ADD_DEPTH] = {};
        load_wide(tiles.source(0), at, tiles.end, a);
        load_wide(tiles.source(1), at, tiles.end, b);
#pragma unroll
        for (u32 u = 0; u < gpu::ADD_DEPTH; u++) a[u] = {sum(a[u].low, b[u].low), sum(a[u].high, b[u].high)};
        store_wide(tiles, at, a);
    }
}

INLINE bool copy_narrow(const Tiles& tiles) {
    constexpr u32 DEPTH = gpu::NARROW_COPY_DEPTH;
    u32 tag = tiles.piece.channel().tag();
    for (u32 at = tiles.start + 8 * lane(); at < tiles.end; at += warps() * NARROW_ROW * DEPTH) {
        Pair data[1][DEPTH] = {};
        if (!collect(tiles, 0, at, tag, data)) return false;
        u64 words[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) words[u] = payload(data[0][u]);
        store_narrow(tiles, at, words, tag);
    }
    return true;
}

template <typename Format>
INLINE bool fold_narrow(const Tiles& tiles, Fold fold) {
    // Half the sources of a wide fold. This loop calls the watchdog, and any more would spill the registers of every step.
    constexpr u32 BREADTH = (BREADTH_OF<Format> + 1) / 2, DEPTH = gpu::FOLD_DEPTH;
    const Work& work = tiles.piece.work;
    u32 tag = tiles.piece.channel().tag();
    for (u32 at = tiles.start + 8 * lane(); at < tiles.end; at += warps() * NARROW_ROW * DEPTH) {
        Unit<Format> sums[DEPTH] = {};
#pragma unroll 1
        for (u32 first = 0; first < tiles.sources; first += BREADTH) {
            Pair data[BREADTH][DEPTH] = {};
            if (!collect(tiles, first, at, tag, data)) return false;
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++) {
                if (first + s >= tiles.sources) break;
                bool is_scaled = tiles.source(first + s).is_scaled();
                u32 weight = Format::KEEPS_MEANS ? tiles.weight(first + s) : 0;
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) {
                    u64 word = payload(data[s][u]);
                    if (is_scaled) word = apply_factor<Format>(word, work);
                    sums[u].take(s == 0 && first == 0, word, fold, weight);
                }
            }
        }
        u64 words[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) words[u] = sums[u].finish(fold);
        store_narrow(tiles, at, words, tag);
    }
    return true;
}

template <typename Format>
INLINE bool fold_as(const Tiles& tiles, bool wide, Fold fold) {
    if (!wide) return fold_narrow<Format>(tiles, fold);
    fold_wide<Format>(tiles, fold);
    return true;
}

// False if this thread gave up a wait.
INLINE bool run_tiles(const Tiles& tiles, bool wide, bool copies, bool adds, u32 type, Fold fold) {
    if (tiles.source(0).is_multicast()) return multicast::reduce(tiles, wide, fold), true;
    if (gpu::ADD_DEPTH > gpu::FOLD_DEPTH && wide && adds) {
        if (type == F32) add_wide<Float32>(tiles, fold);
        else if (type == BF16) add_wide<BFloat16>(tiles, fold);
        else add_wide<Float16>(tiles, fold);
        return true;
    }
    if (copies) return wide ? (copy_wide(tiles), true) : copy_narrow(tiles);
    if constexpr (gpu::COMPACT) return fold_as<AnyFormat>(tiles, wide, fold);
    else return with_format(type, [&](auto format) { return fold_as<decltype(format)>(tiles, wide, fold); });
}

// Fills in the table. True if this thread met an address that rules out wide accesses.
INLINE bool resolve(const Piece& piece, MoveTable& table, Step step, const u64* items, Chunk chunk) {
    u32 count = step.count(), places = (step.size() - count) >> step.has_weights();
    bool is_narrow = false;
    if (gpu::thread_index() == 0) table.weights = step.has_weights() ? items + count + places : nullptr;
#pragma unroll 1
    for (u32 i = gpu::thread_index(); i < count + places; i += gpu::thread_count()) {
        u64 word = items[i];
        if (i < count) {
            table.transfers[i] = u32(word) | u64(piece.size_of(Transfer{word}.extent(), chunk)) << 32;
            continue;
        }
        Place place{word};
        bool is_buffer = place.kind() == BUFFER, is_scaled = is_buffer && place.buffer() == INPUT && piece.work.op == PRE_MUL_SUM;
        u64 address = piece.address_of(place, chunk), marks = is_scaled ? Location::IS_SCALED : 0;
        if (place.kind() == LL_SOURCE || place.kind() == LL_TARGET) marks |= Location::IS_LL;
        if (HAS_MULTICAST && (place.kind() == MULTICAST || place.kind() == MULTICAST_BUFFER)) marks |= Location::IS_MULTICAST;
        if (is_buffer && chunk.is_one_of_many) marks |= Location::IS_STREAMED;
        if (place.kind() == SCRATCH && place.local_rank() == piece.batch.me) marks |= Location::IS_NEAR;
        table.locations[i - count] = Location::of(address, marks);
        table.writers[i - count] = place.local_rank();
        is_narrow |= is_scaled || address % 16 != 0;
    }
    return is_narrow && !step.has_ll();
}

template <u32 N>
constexpr u32 LOG2 = 1 + LOG2<N / 2>;
template <>
constexpr u32 LOG2<1> = 0;

// Runs a resolved step. False if this thread gave up a wait.
INLINE bool run_transfers(const Piece& piece, const MoveTable& table, Step step, bool step_is_wide) {
    // Tiles are dealt to the warps in turn across all transfers, so that short transfers run side by side.
    u32 my_tile = warp(), last_tiles = 0;
#pragma unroll 1
    for (u32 i = 0; i < step.count(); i++) {
        Transfer transfer{table.transfers[i]};
        u32 type = piece.work.data_type, op = piece.work.op;
        // A step's transfers are mostly alike but for their first place, and a warp has tiles in few of them. Only
        // multicast, weights and a factor make the tiles depend on more than this word.
        bool is_plain = !(HAS_MULTICAST && step.has_multicast()) && !step.has_weights() && op != PRE_MUL_SUM;
        if (is_plain && i != 0 && (transfer.word ^ table.transfers[i - 1]) < MAX_PLACES && my_tile >= last_tiles) {
            my_tile -= last_tiles;
            continue;
        }
        last_tiles = 0;
        Tiles tiles{piece, table, transfer.first_place(), transfer.sources(), transfer.targets(), 0, 0};
        Fold fold = fold_of(piece.work, transfer.finishes());
        bool has_weights = step.has_weights() && tiles.weight(0) != 0, starts_wide = step_is_wide;
        if (has_weights) fold.divisor = tiles.weight(tiles.sources);
        bool copies = tiles.sources == 1 && fold.divisor == 0 && !(op == PRE_MUL_SUM && tiles.source(0).is_scaled());
        bool adds = gpu::ADD_DEPTH > gpu::FOLD_DEPTH && tiles.sources == 2 && !has_weights && fold.op == SUM && (type == F32 || type == BF16 || type == F16);
        if (tiles.source(0).is_multicast()) copies = true, starts_wide &= multicast::is_wide(type);
        u32 wide_shift = LOG2<WIDE_ROW> + (copies ? LOG2<gpu::COPY_DEPTH> : adds ? LOG2<gpu::ADD_DEPTH> : LOG2<gpu::FOLD_DEPTH>);

        u32 size = transfer.word >> 32, done = 0;
#pragma unroll 1
        for (bool wide = starts_wide; done < size; wide = false) {
            u32 shift = wide ? wide_shift : LOG2<NARROW_ROW> + (copies ? LOG2<gpu::NARROW_COPY_DEPTH> : LOG2<gpu::FOLD_DEPTH>);
            tiles.end = wide ? size & ~15u : size;
            tiles.start = done + (my_tile << shift);
            if (tiles.start < tiles.end && !run_tiles(tiles, wide, copies, adds, type, fold)) return false;
            u32 count = (tiles.end - done + (1 << shift) - 1) >> shift;
            my_tile = (my_tile - count) & (warps() - 1);
            last_tiles += count;
            done = tiles.end;
        }
    }
    return true;
}

// The whole block calls this. `failed` is that of this thread; the result is false if the whole block has stopped.
INLINE bool move(const Piece& piece, MoveTable& table, Step step, const u64* items, Chunk chunk, bool& failed) {
    if (HAS_MULTICAST && step.has_multicast()) multicast::begin_move();
    bool is_narrow = gpu::barrier_any(resolve(piece, table, step, items, chunk) || failed);
    if (is_narrow && gpu::barrier_any(failed)) return false;
    failed = !run_transfers(piece, table, step, !is_narrow && !step.has_ll());
    if (step.has_ll()) gpu::flush_stores();  // Packets need no order, but a peer is polling for them.
    if (HAS_MULTICAST && step.has_multicast() && !multicast::end_move(piece)) failed = true;
    return true;
}

}  // namespace weftline
