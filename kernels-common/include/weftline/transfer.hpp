// A transfer whose places have become addresses, and the loads and stores of one warp's tiles of it.
#pragma once
#include "arithmetic.hpp"
#include "piece.hpp"
#include "watchdog.hpp"

namespace weftline {

// One source or target, in one word. Marks take the top bits of its address, which on every device only repeat the next.
struct Location {
    static constexpr u32 MARKS = 5;
    static constexpr u64 IS_LL = 1ull << 63, IS_MULTICAST = 1ull << 62;
    static constexpr u64 IS_SCALED = 1ull << 61;    // An input of a pre-multiplied sum.
    static constexpr u64 IS_STREAMED = 1ull << 60;  // Used once, so it should not push scratch out of the cache.
    static constexpr u64 IS_NEAR = 1ull << 59;      // In this rank's own scratch.
    u64 word;

    static INLINE Location of(u64 address, u64 marks) { return {address << MARKS >> MARKS | marks}; }
    INLINE u64 address() const { return u32(word) | u64(i32(word >> 32 << MARKS) >> MARKS) << 32; }
    INLINE bool is_ll() const { return word & IS_LL; }
    INLINE bool is_multicast() const { return HAS_MULTICAST && word & IS_MULTICAST; }
    INLINE bool is_scaled() const { return word & IS_SCALED; }
    INLINE u64 policy() const { return gpu::cache_policy(word & IS_STREAMED); }
};

// A move, resolved for one chunk. It lies in the block's shared memory.
struct MoveTable {
    Location locations[MAX_PLACES];
    u8 writers[MAX_PLACES];  // Of the LL sources.
    // Each transfer's word, with the chunk's size in bytes as its upper half.
    u64 transfers[MAX_PLACES / 2];
    const u64* weights;  // Null if the move has none.
};

// One transfer, as one warp sees it.
struct Tiles {
    const Piece& piece;
    const MoveTable& table;
    u32 first, sources, targets;  // Its places in the table.
    u32 start, end;               // This warp's first tile, and the end of the transfer, in bytes.

    INLINE Location source(u32 i) const { return table.locations[first + i]; }
    INLINE Location target(u32 i) const { return source(sources + i); }
    // A source's weight, and after the sources the divisor. It is 0 unless the transfer has weights.
    INLINE u32 weight(u32 i) const { return table.weights != nullptr ? gpu::load_image(table.weights + (first + i)) : 0; }
};

// A platform with HAS_MULTICAST defines these, after it has included the interpreter.
namespace multicast {
INLINE void store(const Piece&, u64 address, Pair data);
INLINE void store(const Piece&, u64 address, u64 word);
// Whether `reduce` can move 16 bytes of this type in one access.
INLINE bool is_wide(u32 data_type);
// Runs a warp's tiles of a transfer whose source is the multicast address. The tiles are as long as a copy's.
INLINE void reduce(const Tiles&, bool wide, Fold);
// The whole block calls these around a move that names the multicast address. False if this thread has reported a failure.
INLINE void begin_move();
INLINE bool end_move(const Piece&);

#if !HAS_MULTICAST  // No step leads here.
INLINE void store(const Piece&, u64, Pair) {}
INLINE void store(const Piece&, u64, u64) {}
INLINE bool is_wide(u32) { return false; }
INLINE void reduce(const Tiles&, bool, Fold) {}
INLINE void begin_move() {}
INLINE bool end_move(const Piece&) { return true; }
#endif
}  // namespace multicast

// A wide access is of 16 bytes at `at`, and at the same place in the next DEPTH - 1 rows.
template <u32 DEPTH>
INLINE void load_wide(Location source, u32 at, u32 end, Pair (&data)[DEPTH]) {
    u64 address = source.address() + at, policy = source.policy();
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++)
        if (at + WIDE_ROW * u < end) data[u] = gpu::load_pair(address + WIDE_ROW * u, policy);
}

// Each of the first threads asks for a line of the warp's next tile.
template <u32 DEPTH>
INLINE void prefetch_wide(Location source, u32 at, u32 end) {
    u32 next = at + warps() * WIDE_ROW * DEPTH + (128 - 16) * lane();
    if (source.word & Location::IS_NEAR && 128 * lane() < WIDE_ROW * DEPTH && next < end) gpu::prefetch(source.address() + next);
}

template <u32 DEPTH>
INLINE void store_wide(const Tiles& tiles, u32 at, const Pair (&data)[DEPTH]) {
#pragma unroll 1
    for (u32 t = 0; t < tiles.targets; t++) {
        Location target = tiles.target(t);
        u64 address = target.address() + at, policy = target.policy();
        if (target.is_multicast()) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                if (at + WIDE_ROW * u < tiles.end) multicast::store(tiles.piece, address + WIDE_ROW * u, data[u]);
            continue;
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at + WIDE_ROW * u < tiles.end) gpu::store_pair(address + WIDE_ROW * u, data[u], policy);
    }
}

// Starts reading 8 bytes at `at` in each of DEPTH rows, in the form of LL packets whatever the source is.
template <u32 DEPTH>
INLINE void load_narrow(Location source, u32 at, u32 end, u32 tag, Pair (&data)[DEPTH]) {
    u64 address = source.address() + at;
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) data[u] = packets_of(0, tag);
    if (source.is_ll()) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) gpu::poll_pair_if(at + NARROW_ROW * u < end, address + at + WIDE_ROW * u, data[u]);
    } else if (address % 4 == 0 && (end % 8 == 0 || at + NARROW_ROW * DEPTH <= end)) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) gpu::load_payload_if(at + NARROW_ROW * u < end, address + NARROW_ROW * u, data[u]);
    } else {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) {
            u32 row = NARROW_ROW * u;
            if (at + row < end) data[u] = packets_of(load_ragged(address + row, min(end - at - row, 8u)), tag);
        }
    }
}

// A piece has a fixed address, so this takes fewer of a move's registers than the call with a channel.
OUTLINE u64 call_inspect(const Piece& piece, u64 state, u32 awaited) { return inspect(piece.channel(), state, awaited); }

// Reads up to BREADTH sources from `first` on, again and again until all their packets have landed.
template <u32 BREADTH, u32 DEPTH>
INLINE bool collect(const Tiles& tiles, u32 first, u32 at, u32 tag, Pair (&data)[BREADTH][DEPTH]) {
    for (Watchdog watchdog;;) {
#pragma unroll
        for (u32 s = 0; s < BREADTH; s++) {
            if (first + s >= tiles.sources) break;
            load_narrow(tiles.source(first + s), at, tiles.end, tag, data[s]);
        }
        u32 missing = BREADTH;
#pragma unroll
        for (u32 s = 0; s < BREADTH; s++) {
            if (first + s >= tiles.sources) break;
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                if (!has_landed(data[s][u], tag)) missing = s;
        }
        if (missing == BREADTH) return true;
        if (watchdog.is_due() && watchdog.gives_up(tiles.piece, tiles.table.writers[tiles.first + first + missing])) return false;
    }
}

template <u32 DEPTH>
INLINE void store_narrow(const Tiles& tiles, u32 first_at, const u64 (&words)[DEPTH], u32 tag) {
#pragma unroll 1
    for (u32 t = 0; t < tiles.targets; t++) {
        Location target = tiles.target(t);
        if (target.is_ll()) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                gpu::push_pair_if(first_at + NARROW_ROW * u < tiles.end, target.address() + 2 * first_at + WIDE_ROW * u, packets_of(words[u], tag));
            continue;
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) {
            u32 at = first_at + NARROW_ROW * u;
            u64 address = target.address() + at;
            if (at >= tiles.end) break;
            // A multicast slot has room for the rest of a ragged word.
            if (target.is_multicast()) multicast::store(tiles.piece, address, words[u]);
            else if (at + 8 <= tiles.end && address % 8 == 0) gpu::store<u64>(address, words[u]);
            else store_ragged(address, min(tiles.end - at, 8u), words[u]);
        }
    }
}

}  // namespace weftline
