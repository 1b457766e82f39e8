// Transfers whose source is the switch.
//
// A slot starts and ends on a multiple of 16 bytes, so the switch is always asked for whole words, and what lies
// past a ragged tail is never stored in a caller's buffer.
#pragma once
#include "work.cuh"

// The switch has vectors only of these types. The others go 8 bytes at a time, which keeps a warp's accesses dense.
INLINE bool has_switched_pairs(u32 type) { return type == F32 || type == F16 || type == BF16; }

// Divides an average, and gives every NaN the same bits.
template <typename Format>
INLINE u64 finish_switched(u64 word, Fold fold) {
    Unit<Format> unit;
    unit.start(word);
    return unit.finish(fold);
}

template <typename Format, u32 OP>
INLINE void load_pairs(const Work& work, u32 at, Pair (&data)[COPY_DEPTH]) {
#pragma unroll
    for (u32 u = 0; u < COPY_DEPTH; u++)
        if (at + 512 * u < work.end) data[u] = load_switched_pair<Format, OP>((work.source(0) & WORD_MASK) + at + 512 * u);
}

template <typename Format>
INLINE void reduce_pairs(const Work& work, u32 at, Fold fold, Pair (&data)[COPY_DEPTH]) {
    if (Format::BITS == 32 || fold.op == SUM) load_pairs<Format, SUM>(work, at, data);
    if constexpr (Format::BITS == 16) {
        if (fold.op == MAX) load_pairs<Format, MAX>(work, at, data);
        if (fold.op == MIN) load_pairs<Format, MIN>(work, at, data);
        // The switch has rounded already, so the host asks it for no average of these types.
        fold.divisor = 0;
    }
#pragma unroll
    for (u32 u = 0; u < COPY_DEPTH; u++)
        data[u] = {finish_switched<Format>(data[u].low, fold), finish_switched<Format>(data[u].high, fold)};
}

INLINE void reduce_switched_wide(Work work, u32 type, Fold fold) {
    for (u32 at = work.start + 16 * lane(); at < work.end; at += WARPS * 512 * COPY_DEPTH) {
        Pair data[COPY_DEPTH] = {};
        if (type == F32) reduce_pairs<Single>(work, at, fold, data);
        else if (type == BF16) reduce_pairs<Brain>(work, at, fold, data);
        else reduce_pairs<Half>(work, at, fold, data);
        store_wide(work, at, data);
    }
}

template <typename Format, u32 OP, bool SIGNED = false>
INLINE void load_words(const Work& work, u32 at, u64 (&words)[NARROW_COPY_DEPTH]) {
#pragma unroll
    for (u32 u = 0; u < NARROW_COPY_DEPTH; u++)
        if (at + 256 * u < work.end) words[u] = load_switched_word<Format, OP, SIGNED>((work.source(0) & WORD_MASK) + at + 256 * u);
}

enum class Order { None, Float, Integer };

// `ORDER` says which minima and maxima the switch has for the format.
template <typename Format, Order ORDER>
INLINE void reduce_words(const Work& work, u32 at, Fold fold, u64 (&words)[NARROW_COPY_DEPTH]) {
    bool is_signed = ORDER == Order::Integer && fold.is_signed;
    if (fold.op == SUM) load_words<Format, SUM>(work, at, words);
    if constexpr (ORDER != Order::None) {
        if (fold.op == MAX && !is_signed) load_words<Format, MAX>(work, at, words);
        if (fold.op == MIN && !is_signed) load_words<Format, MIN>(work, at, words);
    }
    if constexpr (ORDER == Order::Integer) {
        if (fold.op == MAX && is_signed) load_words<Format, MAX, true>(work, at, words);
        if (fold.op == MIN && is_signed) load_words<Format, MIN, true>(work, at, words);
    }
    if (Format::BITS == 16) fold.divisor = 0;
#pragma unroll
    for (u32 u = 0; u < NARROW_COPY_DEPTH; u++) words[u] = finish_switched<Format>(words[u], fold);
}

INLINE void reduce_switched_narrow(Work work, u32 type, Fold fold) {
    for (u32 at = work.start + 8 * lane(); at < work.end; at += WARPS * 256 * NARROW_COPY_DEPTH) {
        u64 words[NARROW_COPY_DEPTH] = {};
        if (type == F32) reduce_words<Single, Order::None>(work, at, fold, words);
        else if (type == BF16) reduce_words<Brain, Order::Float>(work, at, fold, words);
        else if (type == F16) reduce_words<Half, Order::Float>(work, at, fold, words);
        else if (type == F64) reduce_words<Double, Order::None>(work, at, fold, words);
        else if (type <= U32) reduce_words<Integer32, Order::Integer>(work, at, fold, words);
        else reduce_words<Integer64, Order::Integer>(work, at, fold, words);
        deliver(work, at, words, piece.tag);
    }
}

// The multicast address and the members' own addresses are aliases, which only this fence orders. It goes on both
// sides of a step that uses the switch, between barriers, so that one thread's is on the path of all.
INLINE void cross_aliases() {
    __syncthreads();
    if (threadIdx.x == 0) fence_alias();
}

// A rank that fails or exits takes its memory out of the multicast object, whoever is still using that. So after a step
// through the switch, and before anything is passed on, one thread has the switch count its members. False if one is missing.
OUTLINE bool is_switch_whole() {
    __syncthreads();
    if (threadIdx.x != 0 || load_switched_word<Integer64, SUM>(piece.batch.multicast + PREFIX_PRESENT) == piece.batch.members) return true;
    report_withdrawal(NOBODY);
    return false;
}
