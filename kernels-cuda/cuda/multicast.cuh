// Transfers whose source is the multicast address, which the switch reduces.
//
// A slot starts and ends on a multiple of 16 bytes, so the switch is always asked for whole words, and what lies
// past a ragged tail is never stored in a caller's buffer. Symmetric buffers are offered only if they have no such tail.
#pragma once
#include <multimem.cuh>

namespace weftline::multicast {

using gpu::COPY_DEPTH;
using gpu::NARROW_COPY_DEPTH;

// The switch has vectors only of these types. The others go 8 bytes at a time, which keeps a warp's accesses dense.
INLINE bool is_wide(u32 type) { return type == F32 || type == F16 || type == BF16; }

// Divides an average, and gives every NaN the same bits.
template <typename Format>
INLINE u64 finish(u64 word, Fold fold) {
    Unit<Format> unit;
    unit.start(word);
    return unit.finish(fold);
}

template <typename Format, u32 OP>
INLINE void load_pairs(const Tiles& tiles, u32 at, Pair (&data)[COPY_DEPTH]) {
#pragma unroll
    for (u32 u = 0; u < COPY_DEPTH; u++)
        if (at + WIDE_ROW * u < tiles.end) data[u] = load_reduce_pair<Format, OP>(tiles.piece, tiles.source(0).address() + at + WIDE_ROW * u);
}

template <typename Format>
INLINE void reduce_pairs(const Tiles& tiles, u32 at, Fold fold, Pair (&data)[COPY_DEPTH]) {
    if (Format::BITS == 32 || fold.op == SUM) load_pairs<Format, SUM>(tiles, at, data);
    if constexpr (Format::BITS == 16) {
        if (fold.op == MAX) load_pairs<Format, MAX>(tiles, at, data);
        if (fold.op == MIN) load_pairs<Format, MIN>(tiles, at, data);
        // The switch has rounded already, so the host asks it for no average of these types.
        fold.divisor = 0;
    }
#pragma unroll
    for (u32 u = 0; u < COPY_DEPTH; u++)
        data[u] = {finish<Format>(data[u].low, fold), finish<Format>(data[u].high, fold)};
}

INLINE void reduce_wide(const Tiles& tiles, u32 type, Fold fold) {
    for (u32 at = tiles.start + 16 * lane(); at < tiles.end; at += warps() * WIDE_ROW * COPY_DEPTH) {
        Pair data[COPY_DEPTH] = {};
        if (type == F32) reduce_pairs<Float32>(tiles, at, fold, data);
        else if (type == BF16) reduce_pairs<BFloat16>(tiles, at, fold, data);
        else reduce_pairs<Float16>(tiles, at, fold, data);
        store_wide(tiles, at, data);
    }
}

template <typename Format, u32 OP, bool SIGNED = false>
INLINE void load_words(const Tiles& tiles, u32 at, u64 (&words)[NARROW_COPY_DEPTH]) {
#pragma unroll
    for (u32 u = 0; u < NARROW_COPY_DEPTH; u++)
        if (at + NARROW_ROW * u < tiles.end) words[u] = load_reduce_word<Format, OP, SIGNED>(tiles.piece, tiles.source(0).address() + at + NARROW_ROW * u);
}

enum class Order { None, Float, Integer };

// `ORDER` says which minima and maxima the switch has for the format.
template <typename Format, Order ORDER>
INLINE void reduce_words(const Tiles& tiles, u32 at, Fold fold, u64 (&words)[NARROW_COPY_DEPTH]) {
    bool is_signed = ORDER == Order::Integer && fold.is_signed;
    if (fold.op == SUM) load_words<Format, SUM>(tiles, at, words);
    if constexpr (ORDER != Order::None) {
        if (fold.op == MAX && !is_signed) load_words<Format, MAX>(tiles, at, words);
        if (fold.op == MIN && !is_signed) load_words<Format, MIN>(tiles, at, words);
    }
    if constexpr (ORDER == Order::Integer) {
        if (fold.op == MAX && is_signed) load_words<Format, MAX, true>(tiles, at, words);
        if (fold.op == MIN && is_signed) load_words<Format, MIN, true>(tiles, at, words);
    }
    if (Format::BITS == 16) fold.divisor = 0;
#pragma unroll
    for (u32 u = 0; u < NARROW_COPY_DEPTH; u++) words[u] = finish<Format>(words[u], fold);
}

INLINE void reduce_narrow(const Tiles& tiles, u32 type, Fold fold) {
    for (u32 at = tiles.start + 8 * lane(); at < tiles.end; at += warps() * NARROW_ROW * NARROW_COPY_DEPTH) {
        u64 words[NARROW_COPY_DEPTH] = {};
        if (type == F32) reduce_words<Float32, Order::None>(tiles, at, fold, words);
        else if (type == BF16) reduce_words<BFloat16, Order::Float>(tiles, at, fold, words);
        else if (type == F16) reduce_words<Float16, Order::Float>(tiles, at, fold, words);
        else if (type == F64) reduce_words<Float64, Order::None>(tiles, at, fold, words);
        else if (type == I32 || type == U32) reduce_words<Integer32, Order::Integer>(tiles, at, fold, words);
        else reduce_words<Integer64, Order::Integer>(tiles, at, fold, words);
        store_narrow(tiles, at, words, tiles.piece.channel().tag());
    }
}

INLINE void reduce(const Tiles& tiles, bool wide, Fold fold) {
    if (wide) reduce_wide(tiles, tiles.piece.work.data_type, fold);
    else reduce_narrow(tiles, tiles.piece.work.data_type, fold);
}

// The multicast address and the local ranks' own addresses are aliases, which only this fence orders. It goes on both
// sides of a move, between barriers, so that one thread's fence is on the path of all.
INLINE void begin_move() {
    gpu::barrier();
    // No test fails without this: every address of the weak-memory model is one location, so it has no aliases to order.
    if (gpu::thread_index() == 0) fence_alias();
}

// A rank that fails or exits takes its memory out of the multicast object, whoever is still using that. So after a move,
// and before anything is passed on, one thread has the switch count the local ranks. False if one is missing.
OUTLINE bool is_whole(const Piece& piece) {
    gpu::barrier();
    if (gpu::thread_index() != 0) return true;
    if (load_reduce_word<Integer64, SUM>(piece, piece.batch.multicast + prefix::PRESENT) == piece.batch.local_ranks) return true;
    report_withdrawal(piece.channel(), NOBODY);
    return false;
}

INLINE bool end_move(const Piece& piece) {
    begin_move();
    // The trial at set-up runs alone, and judges the switch by its results.
    return piece.work.role == ALONE || is_whole(piece);
}

}  // namespace weftline::multicast
