// The arithmetic of RMSNorm that spans a row, in the order that hal-core's `exec::operands` lays down.
#pragma once
#include "rows.hpp"

namespace weftline {

// Folds COUNT neighbours, a power of two, as a balanced tree.
template <u32 COUNT, typename Combine>
INLINE float fold_tree(const float* values, Combine combine) {
    if constexpr (COUNT == 1) return values[0];
    else return combine(fold_tree<COUNT / 2>(values, combine), fold_tree<COUNT / 2>(values + COUNT / 2, combine));
}

template <u32 COUNT>
INLINE float sum_or_peak(const float (&values)[COUNT], bool is_peak) {
    if (is_peak) return fold_tree<COUNT>(values, [](float a, float b) { return gpu::greater_of(a, b); });
    return fold_tree<COUNT>(values, [](float a, float b) { return a + b; });
}

template <u32 COUNT>
INLINE float squares_of(const float (&values)[COUNT]) {
    float squares[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) squares[i] = values[i] * values[i];
    return sum_or_peak(squares, false);
}

template <u32 COUNT>
INLINE float weighted_peak_of(const float (&values)[COUNT], const float (&weights)[COUNT], float bias) {
    float sizes[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) sizes[i] = magnitude(values[i] * (weights[i] + bias));
    return sum_or_peak(sizes, true);
}

// What a row's elements are multiplied and divided by.
struct Factors {
    float factor, scale;

    // `given` is the call's scale, unless it has one for each row.
    static INLINE Factors of(const NormOperands& norm, float squares, float peak, float given) {
        float mean = gpu::divide(squares, float(norm.width)) + bit_cast<float>(norm.epsilon);
        float factor = gpu::divide(1.0f, gpu::square_root(mean));
        return {factor, norm.scaling == SCALE_PER_ROW ? scale_for(peak * factor) : given};
    }

    // Turns the new residual into the output, before it is rounded.
    template <u32 COUNT>
    INLINE void apply(float (&values)[COUNT], const float (&weights)[COUNT], float bias) const {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) values[i] = values[i] * factor * (weights[i] + bias);
    }
};

INLINE float given_scale(const NormOperands& norm) { return bit_cast<float>(norm.scaling == SCALE_IN_MEMORY ? gpu::load<u32>(norm.scales) : norm.scale); }

// The most rows, and the most leaves of all those, that a block adds up at once in its shared memory.
constexpr u32 TILE_ROWS = 256, LEAVES = 4096;

// Partial results for up to TILE_ROWS rows, each with a power of two of leaves. It lies in shared memory.
struct RowSums {
    static constexpr u32 RADIX_SHIFT = 4, RADIX = 1 << RADIX_SHIFT;
    // The leaves, and then room for the next level. A gap after each RADIX values keeps threads apart in the banks.
    float values[(LEAVES + TILE_ROWS) / RADIX * (RADIX + 1)];
    static_assert(LEAVES / RADIX <= TILE_ROWS, "the second level fits");

    INLINE float& operator[](u32 index) { return values[index + index / RADIX]; }

    // The whole block calls this once it has set the leaves. The thread `row % thread_count()` gets `take(row, result)`,
    // and a barrier must come before the leaves are set again.
    template <typename Take>
    INLINE void fold(u32 rows, u32 leaf_shift, bool is_peak, Take take) {
#pragma unroll 1
        for (u32 from = 0, to = LEAVES;; from ^= LEAVES, to ^= LEAVES) {
            u32 shift = min(leaf_shift, u32(RADIX_SHIFT));
            leaf_shift -= shift;
            gpu::barrier();
            for_threads(rows << leaf_shift, [&](u32 node) {
                const float* first = &(*this)[from + (node << shift)];
                float children[RADIX];
#pragma unroll
                for (u32 i = 0; i < RADIX; i++) children[i] = i >> shift == 0 ? first[i] : 0;
                float result = sum_or_peak(children, is_peak);
                if (leaf_shift == 0) take(node, result);
                else (*this)[to + node] = result;
            });
            if (leaf_shift == 0) return;
        }
    }
};

}  // namespace weftline
