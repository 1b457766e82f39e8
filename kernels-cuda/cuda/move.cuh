// The move step. Threads first resolve its places to addresses; then each warp takes tiles of its transfers.
//
// A step whose addresses are all multiples of 16 moves 16 bytes per access. Packets, pre-multiplied
// inputs, odd addresses and tails go 8 bytes at a time.
#pragma once
#include "work.cuh"
#if HAS_SWITCH
#include "switch.cuh"
#endif

INLINE void copy_wide(Work work) {
    for (u32 at = work.start + 16 * lane(); at < work.end; at += WARPS * 512 * COPY_DEPTH) {
        Pair data[COPY_DEPTH] = {};
        load_wide(work.source(0), at, work.end, data);
        store_wide(work, at, data);
    }
}

// Sources in flight per thread. Bytes need many accumulators, and 64-bit arithmetic many
// temporaries, which leaves fewer registers.
template <typename Format>
constexpr u32 BREADTH = Format::BITS == 8 ? 1 : Format::BITS == 64 ? 2 : 4;

template <typename Format, u32 BREADTH, u32 DEPTH>
INLINE void fold_wide(Work work, Fold fold) {
    for (u32 at = work.start + 16 * lane(); at < work.end; at += WARPS * 512 * DEPTH) {
        Unit<Format> sums[DEPTH][2] = {};
#pragma unroll 1
        for (u32 first = 0; first < work.sources; first += BREADTH) {
            Pair data[BREADTH][DEPTH] = {};
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++)
                if (first + s < work.sources) load_wide(work.source(first + s), at, work.end, data[s]);
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++) {
                if (first + s >= work.sources) break;
                u32 weight = Format::KEEPS_MEANS ? work.weight(first + s) : 0;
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
        store_wide(work, at, results);
    }
}

// The sum of two sources, which is all that rings and two ranks do. It needs no accumulators that last,
// and so has room for twice the accesses in flight.
template <typename Format>
INLINE void add_wide(Work work, Fold fold) {
    fold.op = SUM;
    auto sum = [&](u64 a, u64 b) {
        Unit<Format> unit;
        unit.take(true, a, fold);
        unit.take(false, b, fold);
        return unit.finish(fold);
    };
    for (u32 at = work.start + 16 * lane(); at < work.end; at += WARPS * 512 * ADD_DEPTH) {
        Pair a[ADD_DEPTH] = {}, b[ADD_DEPTH] = {};
        load_wide(work.source(0), at, work.end, a);
        load_wide(work.source(1), at, work.end, b);
#pragma unroll
        for (u32 u = 0; u < ADD_DEPTH; u++) a[u] = {sum(a[u].low, b[u].low), sum(a[u].high, b[u].high)};
        store_wide(work, at, a);
    }
}

// Starts reading 8 bytes at `at` and at each 256 further on, in the form of packets whatever the source is.
template <u32 DEPTH>
INLINE void fetch(u64 source, u32 at, u32 end, u32 tag, Pair (&data)[DEPTH]) {
    u64 address = (source & WORD_MASK) + at;
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) data[u] = packets_of(0, tag);
    if (source & IS_PACKETS) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) poll_pair_if(at + 256 * u < end, address + at + 512 * u, data[u]);
    } else if (address % 4 == 0 && (end % 8 == 0 || at + 256 * DEPTH <= end)) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) load_payload_if(at + 256 * u < end, address + 256 * u, data[u]);
    } else {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at + 256 * u < end) data[u] = packets_of(load_ragged(address + 256 * u, min(end - at - 256 * u, 8u)), tag);
    }
}

// Reads up to BREADTH sources from `first` on, again and again until all their packets have landed.
template <u32 BREADTH, u32 DEPTH>
INLINE bool collect(const Work& work, const u64* places, u32 first, u32 at, u32 tag, Pair (&data)[BREADTH][DEPTH]) {
    for (Watch watch;;) {
#pragma unroll
        for (u32 s = 0; s < BREADTH; s++) {
            if (first + s >= work.sources) break;
            fetch(work.source(first + s), at, work.end, tag, data[s]);
        }
        u32 missing = BREADTH;
#pragma unroll
        for (u32 s = 0; s < BREADTH; s++) {
            if (first + s >= work.sources) break;
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                if (!has_landed(data[s][u], tag)) missing = s;
        }
        if (missing == BREADTH) return true;
        if (watch.is_due() && watch.gives_up(Place{places[work.first + first + missing]}.member())) return false;
    }
}

INLINE bool copy_narrow(Work work, const u64* places) {
    u32 tag = piece.tag;
    for (u32 at = work.start + 8 * lane(); at < work.end; at += WARPS * 256 * NARROW_COPY_DEPTH) {
        Pair data[1][NARROW_COPY_DEPTH] = {};
        if (!collect(work, places, 0, at, tag, data)) return false;
        u64 words[NARROW_COPY_DEPTH];
#pragma unroll
        for (u32 u = 0; u < NARROW_COPY_DEPTH; u++) words[u] = payload(data[0][u]);
        deliver(work, at, words, tag);
    }
    return true;
}

template <typename Format>
INLINE u64 scalar() {
    const Job& job = piece.job;
    return job.flags & SCALAR_IN_MEMORY ? load_ragged(job.scalar, Format::BITS / 8) : job.scalar;
}

template <typename Format>
INLINE bool fold_narrow(Work work, Fold fold, const u64* places) {
    u32 tag = piece.tag;
    for (u32 at = work.start + 8 * lane(); at < work.end; at += WARPS * 256 * FOLD_DEPTH) {
        Unit<Format> sums[FOLD_DEPTH] = {};
#pragma unroll 1
        for (u32 first = 0; first < work.sources; first += BREADTH<Format>) {
            Pair data[BREADTH<Format>][FOLD_DEPTH] = {};
            if (!collect(work, places, first, at, tag, data)) return false;
#pragma unroll
            for (u32 s = 0; s < BREADTH<Format>; s++) {
                if (first + s >= work.sources) break;
                bool scaled = work.source(first + s) & IS_SCALED;
                u32 weight = Format::KEEPS_MEANS ? work.weight(first + s) : 0;
#pragma unroll
                for (u32 u = 0; u < FOLD_DEPTH; u++) {
                    u64 word = payload(data[s][u]);
                    if (scaled) word = premultiply<Format>(word, scalar<Format>());
                    sums[u].take(s == 0 && first == 0, word, fold, weight);
                }
            }
        }
        u64 words[FOLD_DEPTH];
#pragma unroll
        for (u32 u = 0; u < FOLD_DEPTH; u++) words[u] = sums[u].finish(fold);
        deliver(work, at, words, tag);
    }
    return true;
}

template <typename Format>
INLINE bool fold_as(bool wide, Work work, Fold fold, const u64* places) {
    if (!wide) return fold_narrow<Format>(work, fold, places);
    fold_wide<Format, BREADTH<Format>, FOLD_DEPTH>(work, fold);
    return true;
}

INLINE bool run_tiles(bool wide, bool copies, bool adds, u32 type, Work work, Fold fold, const u64* places) {
#if HAS_SWITCH
    if (work.source(0) & IS_SWITCHED) {
        if (wide) reduce_switched_wide(work, type, fold);
        else reduce_switched_narrow(work, type, fold);
        return true;
    }
#endif
    if (wide && adds) {
        if (type == F32) add_wide<Single>(work, fold);
        else if (type == BF16) add_wide<Brain>(work, fold);
        else add_wide<Half>(work, fold);
        return true;
    }
    if (copies) {
        if (!wide) return copy_narrow(work, places);
        copy_wide(work);
        return true;
    }
    if (type == F32) return fold_as<Single>(wide, work, fold, places);
    if (type == BF16) return fold_as<Brain>(wide, work, fold, places);
    if (type == F16) return fold_as<Half>(wide, work, fold, places);
    if (type <= U8) return fold_as<Integer<u32, 8>>(wide, work, fold, places);
    if (type <= U32) return fold_as<Integer32>(wide, work, fold, places);
    if (type <= U64) return fold_as<Integer64>(wide, work, fold, places);
    if (type == F64) return fold_as<Double>(wide, work, fold, places);
    if (type == F8E4M3) return fold_as<E4M3>(wide, work, fold, places);
    return fold_as<E5M2>(wide, work, fold, places);
}

// Fills in a set of addresses and transfers. True if this thread met an address that rules out wide accesses.
INLINE bool resolve(Step step, const u64* items, Chunk chunk, u32 set) {
    u32 count = step.count();
    bool narrow = false;
    if (threadIdx.x == 0) weights_at[set] = step.has_weights() ? items - piece.image + count + step.places() : 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count + step.places(); i += THREADS) {
        u64 word = items[i];
        if (i < count) {
            transfers[set][i] = {u32(word) | u64(bytes_of(Transfer{word}.extent(), chunk)) << 32};
            continue;
        }
        Place place{word};
        u64 address = address_of(place, chunk);
        if (place.kind() == INPUT && bits<16, 8>(piece.job.signature[0]) == PREMULSUM) address |= IS_SCALED;
        narrow |= address & (IS_SCALED | 15);
        if (place.kind() == PACKETS_IN || place.kind() == PACKETS_OUT) address |= IS_PACKETS;
        if (place.kind() <= OUTPUT && chunk.is_one_of_many) address |= PASSES_THROUGH;
        if (HAS_SWITCH && place.kind() == SWITCH) address |= IS_SWITCHED;
        addresses[set][i - count] = address;
    }
    return narrow && !step.has_packets();
}

// Runs a resolved step. False if this thread gave up a wait.
INLINE bool run_transfers(Step step, const u64* items, u32 set, bool step_is_wide) {
    // Tiles are dealt to the warps in turn across all transfers, so that short transfers run side by side.
    u32 my_tile = threadIdx.x / 32, last_tiles = 0;
#pragma unroll 1
    for (u32 i = 0; i < step.count(); i++) {
        Transfer transfer = transfers[set][i];
        u32 type = bits<8, 8>(piece.job.signature[0]), op = bits<16, 8>(piece.job.signature[0]);
        // A step's transfers are mostly alike, and a warp has tiles in few of them. Only the switch, weights and a
        // factor make tiles depend on more than this word.
        if (!has_switch(step) && !step.has_weights() && i != 0 && op != PREMULSUM && (transfer.word ^ transfers[set][i - 1].word) >> 10 == 0 && my_tile >= last_tiles) {
            my_tile -= last_tiles;
            continue;
        }
        last_tiles = 0;
        Work work{set, transfer.first_place(), transfer.sources(), transfer.targets()};
        Fold fold = fold_of(type, op, transfer.finishes(), piece.job.ranks);
        bool has_weights = step.has_weights() && work.weight(0) != 0;
        if (has_weights) fold.divisor = work.weight(work.sources);
        bool copies = work.sources == 1 && fold.divisor == 0 && !(op == PREMULSUM && work.source(0) & IS_SCALED);
        bool adds = work.sources == 2 && !has_weights && fold.op == SUM && (type == F32 || type == BF16 || type == F16);
        bool starts_wide = step_is_wide;
#if HAS_SWITCH
        // A load from the switch has as many accesses in flight as a copy.
        if (work.source(0) & IS_SWITCHED) copies = true, starts_wide &= has_switched_pairs(type);
#endif
        u32 wide_depth = copies ? LOG2<COPY_DEPTH> : adds ? LOG2<ADD_DEPTH> : LOG2<FOLD_DEPTH>;

        u32 size = transfer.extent(), done = 0;
#pragma unroll 1
        for (bool wide = starts_wide; done < size; wide = false) {
            work.end = wide ? size & ~15u : size;
            u32 shift = wide ? 9 + wide_depth : 8 + (copies ? LOG2<NARROW_COPY_DEPTH> : LOG2<FOLD_DEPTH>);
            work.start = done + (my_tile << shift);
            if (work.start < work.end && !run_tiles(wide, copies, adds, type, work, fold, items + step.count())) return false;
            u32 tiles = (work.end - done + (1 << shift) - 1) >> shift;
            my_tile = (my_tile - tiles) % WARPS;
            last_tiles += tiles;
            done = work.end;
        }
    }
    return true;
}
