// The step that applies RMSNorm to whole rows. A first pass measures the rows, and a second reads them again, from the
// cache, and writes the results. Rows that another rank has measured get only the second.
#pragma once
#include "row_sums.hpp"
#include "transfer.hpp"

namespace weftline {

// A block's shared memory during the step.
struct NormMemory {
    NormOperands norm;
    RowSums sums;
    Factors factors[TILE_ROWS];
    // Where the first row of the chunk goes at each target, and where its factors do.
    Location targets[MAX_LOCAL_RANKS][2];
};

// Some neighbouring rows of a transfer.
struct NormRows {
    u64 source;   // Of the chunk.
    u64 factors;  // The address of the chunk's factors, or 0 if they are in shared memory.
    u64 row;      // The number of the chunk's first row in the call's buffers.
    u32 first, count;  // In the chunk.
    u32 targets;
};

// Where the factors are of the rows that lie in a slot of scratch.
INLINE u64 factors_in(const Piece& piece, const NormOperands& norm, Place place, Chunk chunk) {
    u32 slot = Piece::slot_of(place, chunk);
    u64 scratch = piece.address_of(place, chunk) - slot * (chunk.length << piece.work.element_shift);
    return scratch + (norm.factors_at + sizeof(Factors) * slot * (chunk.length / norm.width));
}

// The new residual.
template <typename Form>
INLINE Octet add_octets(Form form, Octet sum, Octet residual) {
    float a[8], b[8];
    sum.decode(form.type, a), residual.decode(form.type, b);
#pragma unroll
    for (u32 i = 0; i < 8; i++) a[i] += b[i];
    return Octet::encode(form.type, a);
}

// Sets a leaf for each eight elements of the rows, padding included.
template <typename Form>
INLINE void set_leaves(Form form, NormMemory& memory, const NormRows& rows, u32 leaf_shift, bool is_peak) {
    constexpr u32 DEPTH = Form::DEPTH, TILE = gpu::WARP_SIZE * DEPTH;
    const NormOperands& norm = memory.norm;
    u32 width = norm.width, size = width << element_shift(form.type), tiles = divide_up(1 << leaf_shift, TILE);
    u64 policy = gpu::cache_policy(false);
    for_warps(rows.count * tiles, [&](u32 unit) {
        u32 row = unit / tiles, leaf = (unit - row * tiles) * TILE + lane();
        u64 source = rows.source + u64(rows.first + row) * size, residual = norm.residual + (rows.row + rows.first + row) * size;
        Octet sums[DEPTH], residuals[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) {
            u32 at = 8 * (leaf + gpu::WARP_SIZE * u);
            sums[u] = load_octet(form, source, at, width, policy);
            residuals[u] = load_octet(form, residual, at, norm.residual != 0 ? width : 0, policy);
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++, leaf += gpu::WARP_SIZE) {
            if (leaf >> leaf_shift != 0) break;
            float values[8], weights[8];
            add_octets(form, sums[u], residuals[u]).decode(form.type, values);
            if (is_peak) load_octet(form, norm.weight, 8 * leaf, width, policy).decode(form.type, weights);
            memory.sums[(row << leaf_shift) + leaf] = is_peak ? weighted_peak_of(values, weights, bit_cast<float>(norm.bias)) : squares_of(values);
        }
    });
}

// The whole block works out the rows' factors.
template <typename Form>
INLINE void measure_rows(Form form, NormMemory& memory, const NormRows& rows, u32 leaf_shift) {
    const NormOperands& norm = memory.norm;
    u32 passes = norm.scaling == SCALE_PER_ROW ? 2 : 1;
    float given = given_scale(norm);
#pragma unroll 1
    for (u32 pass = 0; pass < passes; pass++) {
        set_leaves(form, memory, rows, leaf_shift, pass == 1);
        memory.sums.fold(rows.count, leaf_shift, pass == 1, [&](u32 row, float result) {
            // Between the passes, a row's factor holds its sum of squares.
            Factors& factors = memory.factors[row];
            if (pass == 0) factors.factor = result;
            if (pass + 1 == passes) factors = Factors::of(norm, factors.factor, result, given);
        });
        gpu::barrier();
    }
}

// Gives a row's new residual to the transfer's targets, with its factors if `at` is 0.
template <typename Form>
INLINE void share_octet(Form form, const Piece& piece, const NormMemory& memory, u32 targets, u32 row, u32 at, Octet octet, Factors factors) {
    u32 width = memory.norm.width, shift = element_shift(form.type);
#pragma unroll 1
    for (u32 t = 0; t < targets; t++) {
        u64 start = memory.targets[t][0].address() + (row * width << shift), pair = memory.targets[t][1].address() + sizeof(Factors) * row;
        if (memory.targets[t][0].is_multicast()) {
            multicast::store(piece, start + (at << shift), Pair{octet.words[0], octet.words[1]});
            if (form.type == F32 && at + 4 < width) multicast::store(piece, start + (at << shift) + 16, Pair{octet.words[2], octet.words[3]});
            if (at == 0) multicast::store(piece, pair, bit_cast<u64>(factors));
            continue;
        }
        store_octet(form, start, at, width, octet, gpu::cache_policy(false));
        if (at == 0) gpu::store<u64>(pair, bit_cast<u64>(factors));
    }
}

// A warp writes the results for its tiles, the first of which is `unit`. Returns its first beyond these rows.
template <typename Form>
INLINE u32 apply_rows(Form form, const Piece& piece, const NormMemory& memory, const NormRows& rows, u32 unit, bool is_streamed) {
    constexpr u32 DEPTH = Form::DEPTH, STRIDE = 8 * gpu::WARP_SIZE;
    const NormOperands& norm = memory.norm;
    u32 width = norm.width, size = width << element_shift(form.type), tiles = divide_up(width, STRIDE * DEPTH);
    u64 kept = gpu::cache_policy(false), streamed = gpu::cache_policy(is_streamed);
    bool adds = norm.residual != 0 && rows.factors == 0;
#pragma unroll 1
    for (; unit < rows.count * tiles; unit += warps()) {
        u32 in_tile = unit / tiles, row = rows.first + in_tile, at = (unit - in_tile * tiles) * STRIDE * DEPTH + 8 * lane();
        u64 source = rows.source + u64(row) * size, residual = norm.residual + (rows.row + row) * size;
        Factors factors = rows.factors != 0 ? bit_cast<Factors>(gpu::load<u64>(rows.factors + sizeof(Factors) * row)) : memory.factors[in_tile];
        Octet sums[DEPTH], residuals[DEPTH], weights[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) {
            sums[u] = load_octet(form, source, at + STRIDE * u, width, kept);
            residuals[u] = load_octet(form, residual, at + STRIDE * u, adds ? width : 0, streamed);
            weights[u] = load_octet(form, norm.weight, at + STRIDE * u, width, kept);
        }
        if (at == 0 && norm.scaling == SCALE_PER_ROW) gpu::store<u32>(norm.scales + 4 * (rows.row + row), Float32::encode(factors.scale));
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++, at += STRIDE) {
            if (at >= width) break;
            Octet octet = adds ? add_octets(form, sums[u], residuals[u]) : sums[u];
            share_octet(form, piece, memory, rows.targets, row, at, octet, factors);
            if (norm.residual != 0) store_octet(form, residual, at, width, octet, streamed);
            float values[8], gains[8];
            octet.decode(form.type, values), weights[u].decode(form.type, gains);
            factors.apply(values, gains, bit_cast<float>(norm.bias));
            if (norm.scaling == UNSCALED) {
                store_octet(form, piece.work.buffers[OUTPUT] + (rows.row + row) * size, at, width, Octet::encode(form.type, values), streamed);
                continue;
            }
            u64 codes = quantise(values, gpu::divide(1.0f, factors.scale)), address = piece.work.buffers[OUTPUT] + (rows.row + row) * width + at;
            if (Form::IS_WIDE || (at + 8 <= width && address % 8 == 0)) gpu::store<u64>(address, codes);
            else store_ragged(address, min(width - at, 8u), codes);
        }
    }
    return unit - rows.count * tiles;
}

// The whole block calls this after a barrier.
OUTLINE void normalize(const Piece& piece, NormMemory& memory, Step step, const u64* items, Chunk chunk) {
    fetch_operands(piece, memory.norm);
    const NormOperands& norm = memory.norm;
    const Work& work = piece.work;
    u32 leaf_shift = 0, unit = warp(), chunk_rows = chunk.length / norm.width;
    while (8u << leaf_shift < norm.width) leaf_shift++;
    bool measures = step.action() == MEASURE;
    // Parts and chunks are whole rows, so their numbers give the row's with no long division.
    u64 position = (piece.number + u64(chunk.number) * work.pieces) * chunk_rows, part_rows = work.stride / norm.width;
    u64 addresses = norm.weight | norm.residual | work.buffers[INPUT] | work.buffers[OUTPUT];

    with_form(work.data_type, norm.width % 8 == 0 && addresses % 16 == 0, [&](auto form) {
#pragma unroll 1
        for (u32 i = 0; i < step.count(); i++) {
            Transfer transfer{gpu::load_image(items + i)};
            const u64* places = items + step.count() + transfer.first_place();
            Place source{gpu::load_image(places)};
            u32 total = (piece.size_of(transfer.extent(), chunk) >> work.element_shift) / norm.width;
            u32 at_once = measures ? min(LEAVES >> leaf_shift, TILE_ROWS) : total;
            NormRows rows{piece.address_of(source, chunk), measures ? 0 : factors_in(piece, norm, source, chunk),
                          transfer.extent() * part_rows + position, 0, 0, transfer.targets()};
            for_threads(rows.targets, [&](u32 t) {
                Place target{gpu::load_image(places + 1 + t)};
                memory.targets[t][0] = Location::of(piece.address_of(target, chunk), target.kind() == MULTICAST ? Location::IS_MULTICAST : 0);
                memory.targets[t][1] = Location::of(factors_in(piece, norm, target, chunk), 0);
            });
#pragma unroll 1
            for (; rows.first < total; rows.first += at_once) {
                rows.count = min(total - rows.first, at_once);
                if (measures) measure_rows(form, memory, rows, leaf_shift);
                unit = apply_rows(form, piece, memory, rows, unit, chunk.is_one_of_many);
                if (measures) gpu::barrier();
            }
        }
    });
}

}  // namespace weftline
