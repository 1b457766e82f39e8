// Sums over rows that a block holds in its registers, in the order of `row_sums.hpp`. It needs `gpu::warp_read`.
//
// Each thread has DEPTH leaves of a tile, and its leaf `u` is the tile's `thread_index() + u * thread_count()`. A row has a
// power of two of leaves, padding included, and at least 2^LEAST_LEAF_SHIFT.
#pragma once
#include "row_sums.hpp"

namespace weftline {

// Each warp's sums of squares and peaks. It lies in shared memory. Tiles use two in turn, so that each needs one barrier.
struct TilePartials {
    alignas(8) float squares[1 << LEAST_LEAF_SHIFT], peaks[1 << LEAST_LEAF_SHIFT];
};

template <bool IS_PEAK>
INLINE float merge(float a, float b) { return IS_PEAK ? gpu::greater_of(a, b) : a + b; }

// Gives each lane the result of its `lanes` neighbours, a power of two.
template <bool IS_PEAK>
INLINE float merge_lanes(float value, u32 lanes) {
#pragma unroll
    for (u32 mask = 1; mask < gpu::WARP_SIZE; mask *= 2)
        if (mask < lanes) value = merge<IS_PEAK>(value, gpu::warp_read(value, lane() ^ mask));
    return value;
}

template <u32 DEPTH>
struct RowTile {
    static constexpr u32 WARPS = gpu::READING_WARPS, PARTIALS = DEPTH * WARPS, PER_LANE = PARTIALS > gpu::WARP_SIZE ? 2 : 1;
    static_assert(PARTIALS <= 2 * gpu::WARP_SIZE && PARTIALS <= 1 << LEAST_LEAF_SHIFT, "a lane has at most two partial results");

    // Every thread calls this, and `total` after a barrier.
    template <bool IS_PEAK>
    static INLINE void post(TilePartials& partials, float (&leaves)[DEPTH]) {
        // While a lane has several values, it keeps half of them and gives the others away. Lane `u` ends with leaf `u`.
#pragma unroll
        for (u32 mask = 1; mask < gpu::WARP_SIZE; mask *= 2) {
            if (mask >= DEPTH) leaves[0] = merge<IS_PEAK>(leaves[0], gpu::warp_read(leaves[0], lane() ^ mask));
#pragma unroll
            for (u32 i = 0; i < DEPTH / (2 * mask); i++) {
                float even = leaves[2 * i], odd = leaves[2 * i + 1];
                leaves[i] = merge<IS_PEAK>(lane() & mask ? odd : even, gpu::warp_read(lane() & mask ? even : odd, lane() ^ mask));
            }
        }
        if (lane() < DEPTH) (IS_PEAK ? partials.peaks : partials.squares)[warp() + lane() * WARPS] = leaves[0];
    }

    // The result for a row that depends on the lane. Lane 0 has the first.
    template <bool IS_PEAK>
    static INLINE float total(const TilePartials& partials, u32 leaf_shift) {
        const float* own = (IS_PEAK ? partials.peaks : partials.squares) + PER_LANE * lane();
        float value = PER_LANE == 2 ? merge<IS_PEAK>(own[0], own[1]) : lane() < PARTIALS ? own[0] : 0;
        return merge_lanes<IS_PEAK>(value, (1 << leaf_shift) / (PER_LANE * gpu::WARP_SIZE));
    }

    // Of the values that lanes have derived from `total`, that of the row of this thread's leaf `u`.
    static INLINE float for_leaf(float value, u32 u) { return gpu::warp_read(value, (warp() + u * WARPS) / PER_LANE); }
};

}  // namespace weftline
