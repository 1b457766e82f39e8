// A transfer whose places have become addresses, and the stores to its targets.
#pragma once
#include "arithmetic.cuh"
#include "watch.cuh"
#if HAS_SWITCH
#include <multimem.cuh>
#endif

// Marks in the top byte of a resolved address.
constexpr u64 IS_PACKETS = 1ull << 63;
constexpr u64 IS_SCALED = 1ull << 62;
constexpr u64 PASSES_THROUGH = 1ull << 61;
constexpr u64 IS_SWITCHED = 1ull << 60;

INLINE bool has_switch(Step step) { return HAS_SWITCH && bits<6, 1>(step.word); }

// Two sets, so that one barrier per step is enough: a step fills the set that the last did not read.
__shared__ u64 addresses[2][MAX_PLACES];
__shared__ Transfer transfers[2][MAX_PLACES / 2];
// Where the step's weights are in the image, or 0 if it has none.
__shared__ u32 weights_at[2];

// One transfer, as one warp sees it.
struct Work {
    u32 set, first;  // Its places in `addresses`.
    u32 sources, targets;
    u32 start, end;  // This warp's first tile, and the end of the transfer, in bytes.

    INLINE u64 source(u32 i) const { return addresses[set][first + i]; }
    INLINE u64 target(u32 i) const { return addresses[set][first + sources + i]; }
    // A source's weight, and after the sources the divisor. It is 0 unless the transfer has weights.
    INLINE u32 weight(u32 i) const { return weights_at[set] != 0 ? piece.image[weights_at[set] + first + i] : 0; }
};

// Accesses in flight per thread and source.
constexpr u32 COPY_DEPTH = 8;
constexpr u32 NARROW_COPY_DEPTH = 4;
constexpr u32 ADD_DEPTH = 4;
constexpr u32 FOLD_DEPTH = 2;

template <u32 N>
constexpr u32 LOG2 = 1 + LOG2<N / 2>;
template <>
constexpr u32 LOG2<1> = 0;

INLINE u64 policy_of(u64 place) { return cache_policy(place & PASSES_THROUGH); }

template <u32 DEPTH>
INLINE void load_wide(u64 source, u32 at, u32 end, Pair (&data)[DEPTH]) {
    u64 address = (source & WORD_MASK) + at, policy = policy_of(source);
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++)
        if (at + 512 * u < end) data[u] = load_pair(address + 512 * u, policy);
}

template <u32 DEPTH>
INLINE void store_wide(const Work& work, u32 at, const Pair (&data)[DEPTH]) {
#pragma unroll 1
    for (u32 t = 0; t < work.targets; t++) {
        u64 address = (work.target(t) & WORD_MASK) + at, policy = policy_of(work.target(t));
#if HAS_SWITCH
        if (work.target(t) & IS_SWITCHED) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                if (at + 512 * u < work.end) store_switched_pair(address + 512 * u, data[u]);
            continue;
        }
#endif
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at + 512 * u < work.end) store_pair(address + 512 * u, data[u], policy);
    }
}

template <u32 DEPTH>
INLINE void deliver(const Work& work, u32 first_at, const u64 (&words)[DEPTH], u32 tag) {
#pragma unroll 1
    for (u32 t = 0; t < work.targets; t++) {
        u64 target = work.target(t);
        if (target & IS_PACKETS) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                push_pair_if(first_at + 256 * u < work.end, (target & WORD_MASK) + 2 * first_at + 512 * u, packets_of(words[u], tag));
            continue;
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) {
            u32 at = first_at + 256 * u;
            u64 address = (target & WORD_MASK) + at;
            if (at >= work.end) break;
#if HAS_SWITCH
            // The slot has room for the rest of a ragged word.
            if (target & IS_SWITCHED) {
                store_switched_word(address, words[u]);
                continue;
            }
#endif
            if (at + 8 <= work.end && address % 8 == 0) store_data<u64>(address, words[u]);
            else store_ragged(address, min(work.end - at, 8u), words[u]);
        }
    }
}
