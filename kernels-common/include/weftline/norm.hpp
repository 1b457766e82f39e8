// The step that applies RMSNorm to whole rows. Where it can, a block measures rows in its registers. Otherwise a first pass
// measures them, and a second reads them again, from the cache. Rows that another rank has measured get only the second.
#pragma once
#include "row_tile.hpp"
#include "transfer.hpp"

namespace weftline {

// One transfer's chunk.
struct NormRows {
    u64 source;
    u64 factors;  // The address of its factors, if another rank has measured it.
    u64 row;      // The number of its first row in the call's buffers.
    u32 count;
};

// A block's shared memory during the step.
struct NormMemory {
    NormOperands norm;
    NormRows transfers[MOST_NORMS];
    // Where the first row of the chunk goes at each target, and where its factors do.
    Location targets[MAX_LOCAL_RANKS][2];
    Factors factors[TILE_ROWS];
    union {
        RowSums sums;
        TilePartials partials[2];
    };
};

// Where the factors are of the rows that lie in a slot of scratch.
INLINE u64 factors_in(const Piece& piece, const NormOperands& norm, Place place, Chunk chunk) {
    u32 slot = Piece::slot_of(place, chunk);
    u64 scratch = piece.address_of(place, chunk) - slot * (chunk.length << piece.work.element_shift);
    return scratch + (norm.factors_at + sizeof(Factors) * slot * (chunk.length / norm.width));
}

// The step for rows of one form. Its fields are copies, since every store makes the compiler read shared memory again.
template <typename Form>
struct Normalizer {
    Form form;
    const Piece& piece;
    NormMemory& memory;
    NormOperands norm;
    u64 output, streamed;
    u32 targets;

    INLINE u32 size() const { return norm.width << element_shift(form.type); }
    INLINE Octet load(u64 row, u32 at, bool wanted, u64 policy = gpu::cache_policy(false)) const { return load_octet(form, row, at, wanted ? norm.width : 0, policy); }

    // The new residual.
    INLINE Octet add(Octet sum, Octet residual) const {
        if (norm.residual == 0) return sum;
        float a[8], b[8];
        sum.decode(form.type, a), residual.decode(form.type, b);
#pragma unroll
        for (u32 i = 0; i < 8; i++) a[i] += b[i];
        return Octet::encode(form.type, a);
    }

    // The squares of the new residual, or with `weights` its peak.
    INLINE float leaf_of(Octet octet, const Octet* weights = nullptr) const {
        float values[8], gains[8];
        octet.decode(form.type, values);
        if (weights == nullptr) return squares_of(values);
        return weights->decode(form.type, gains), weighted_peak_of(values, gains, bit_cast<float>(norm.bias));
    }

    // Gives a target the new residual of a row of the chunk, with its factors if `at` is 0.
    INLINE void share(const Location (&target)[2], u32 row, u32 at, Octet octet, Factors factors) const {
        u64 start = target[0].address() + row * size(), pair = target[1].address() + sizeof(Factors) * row;
        if (target[0].is_multicast()) {
            u64 address = start + (at << element_shift(form.type));
            multicast::store(piece, address, Pair{octet.words[0], octet.words[1]});
            if (form.type == F32 && at + 4 < norm.width) multicast::store(piece, address + 16, Pair{octet.words[2], octet.words[3]});
            if (at == 0) multicast::store(piece, pair, bit_cast<u64>(factors));
            return;
        }
        store_octet(form, start, at, norm.width, octet, gpu::cache_policy(false));
        if (at == 0) gpu::store<u64>(pair, bit_cast<u64>(factors));
    }

    // Writes the results for eight elements of a row of the call's buffers.
    template <bool IS_SCALED>
    INLINE void write(u64 row, u32 at, Octet octet, Octet weights, Factors factors) const {
        if (norm.residual != 0) store_octet(form, norm.residual + row * size(), at, norm.width, octet, streamed);
        float values[8], gains[8];
        octet.decode(form.type, values), weights.decode(form.type, gains);
        factors.apply(values, gains, bit_cast<float>(norm.bias));
        if (!IS_SCALED) return store_octet(form, output + row * size(), at, norm.width, Octet::encode(form.type, values), streamed);
        u64 codes = quantise(values, gpu::divide(1.0f, factors.scale)), address = output + row * norm.width + at;
        if (Form::IS_WIDE || (at + 8 <= norm.width && address % 8 == 0)) gpu::store<u64>(address, codes);
        else store_ragged(address, min(norm.width - at, 8u), codes);
        if (at == 0 && norm.scaling == SCALE_PER_ROW) gpu::store<u32>(norm.scales + 4 * row, Float32::encode(factors.scale));
    }

    // Calls `visit(u, write)` for each `u` below DEPTH. Quantising has code apart, so that other calls need not fetch it.
    template <u32 DEPTH, typename Visit>
    INLINE void write_each(Visit visit) const {
        if (is_rare(norm.scaling != UNSCALED)) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) visit(u, [&](auto... arguments) { write<true>(arguments...); });
        } else {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) visit(u, [&](auto... arguments) { write<false>(arguments...); });
        }
    }

    // The second pass over `count` rows from `first` on, of each of `transfers`. Warps take tiles of a row in turn.
    INLINE void apply(const NormRows* all, u32 transfers, u32 first, u32 count) const {
        constexpr u32 DEPTH = Form::DEPTH, STRIDE = 8 * gpu::WARP_SIZE;
        u32 tiles = divide_up(norm.width, STRIDE * DEPTH);
        for_warps(transfers * count * tiles, [&](u32 unit) {
            u32 number = unit / tiles, transfer = number / count, row = first + number - transfer * count;
            u32 at = (unit - number * tiles) * STRIDE * DEPTH + 8 * lane();
            NormRows rows = all[transfer];
            if (row >= rows.count) return;
            // Wide rows come here only once another rank has measured them.
            bool is_own = !Form::IS_WIDE && rows.factors == 0;
            Factors factors = is_own ? memory.factors[row - first] : bit_cast<Factors>(gpu::load<u64>(rows.factors + sizeof(Factors) * row));
            Octet octets[DEPTH], weights[DEPTH];
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) {
                octets[u] = load(rows.source + u64(row) * size(), at + STRIDE * u, true);
                weights[u] = load(norm.weight, at + STRIDE * u, true);
            }
            if (is_own && at < norm.width) {
                octets[0] = add(octets[0], load(norm.residual + (rows.row + row) * size(), at, norm.residual != 0, streamed));
#pragma unroll 1
                for (u32 t = 0; t < targets; t++) share(memory.targets[t], row, at, octets[0], factors);
            }
            write_each<DEPTH>([&](u32 u, auto write) { if (at + STRIDE * u < norm.width) write(rows.row + row, at + STRIDE * u, octets[u], weights[u], factors); });
        });
    }

    // Both passes, with a leaf for each eight elements.
    INLINE void measure_in_passes(const NormRows& rows, u32 leaf_shift) const {
        u32 passes = norm.scaling == SCALE_PER_ROW ? 2 : 1;
        float given = given_scale(norm);
#pragma unroll 1
        for (u32 first = 0, count; first < rows.count; first += count) {
            count = min(rows.count - first, min(LEAVES >> leaf_shift, TILE_ROWS));
#pragma unroll 1
            for (u32 pass = 0; pass < passes; pass++) {
                for_threads(count << leaf_shift, [&](u32 leaf) {
                    u32 row = first + (leaf >> leaf_shift), at = 8 * (leaf & ((1 << leaf_shift) - 1));
                    Octet octet = add(load(rows.source + u64(row) * size(), at, true), load(norm.residual + (rows.row + row) * size(), at, norm.residual != 0));
                    Octet weights = load(norm.weight, at, pass == 1);
                    memory.sums[leaf] = pass == 1 ? leaf_of(octet, &weights) : leaf_of(octet);
                });
                memory.sums.fold(count, leaf_shift, pass == 1, [&](u32 row, float result) {
                    // Between the passes, a row's factor holds its sum of squares.
                    Factors& factors = memory.factors[row];
                    if (pass == 0) factors.factor = result;
                    if (pass + 1 == passes) factors = Factors::of(norm, factors.factor, result, given);
                });
                gpu::barrier();
            }
            apply(&rows, 1, first, count);
            gpu::barrier();
        }
    }

    // Both passes at once, for rows that fit in a tile. `turn` says which of the partial results are free.
    INLINE void measure_in_registers(NormRows rows, u32 leaf_shift, u32& turn) const {
        constexpr u32 DEPTH = Form::DEPTH;
        using Tile = RowTile<DEPTH>;
        auto leaf = [](u32 u) { return gpu::thread_index() + u * gpu::thread_count(); };
        auto column = [&](u32 u) { return 8 * (leaf(u) & ((1 << leaf_shift) - 1)); };
        bool has_scales = is_rare(norm.scaling == SCALE_PER_ROW);
#pragma unroll 1
        for (u32 first = 0; first < rows.count; first += DEPTH * gpu::thread_count() >> leaf_shift, turn ^= 1) {
            auto row = [&](u32 u) { return first + (leaf(u) >> leaf_shift); };
            auto has = [&](u32 u) { return row(u) < rows.count && column(u) < norm.width; };
            Octet octets[DEPTH], others[DEPTH];
            float leaves[DEPTH], given = given_scale(norm);
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) {
                octets[u] = load(rows.source + row(u) * size(), column(u), has(u));
                others[u] = load(norm.residual + (rows.row + row(u)) * size(), column(u), has(u) && norm.residual != 0, streamed);
            }
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) {
                leaves[u] = leaf_of(octets[u] = add(octets[u], others[u]));
                others[u] = load(norm.weight, column(u), has(u));
            }
            Tile::template post<false>(memory.partials[turn], leaves);
            if (has_scales) {
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) leaves[u] = leaf_of(octets[u], &others[u]);
                Tile::template post<true>(memory.partials[turn], leaves);
            }
            gpu::barrier();

            float peak = has_scales ? Tile::template total<true>(memory.partials[turn], leaf_shift) : 0;
            Factors of_lane = Factors::of(norm, Tile::template total<false>(memory.partials[turn], leaf_shift), peak, given), factors[DEPTH];
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++) factors[u] = {Tile::for_leaf(of_lane.factor, u), has_scales ? Tile::for_leaf(of_lane.scale, u) : given};
#pragma unroll 1
            for (u32 t = 0; t < targets; t++) {
                Location target[2] = {memory.targets[t][0], memory.targets[t][1]};
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++)
                    if (has(u)) share(target, row(u), column(u), octets[u], factors[u]);
            }
            write_each<DEPTH>([&](u32 u, auto write) { if (has(u)) write(rows.row + row(u), column(u), octets[u], others[u], factors[u]); });
        }
    }
};

// The whole block calls this after a barrier.
OUTLINE void normalize(const Piece& piece, NormMemory& memory, Step step, const u64* items, Chunk chunk) {
    fetch_operands(piece, memory.norm);
    const NormOperands& norm = memory.norm;
    const Work& work = piece.work;
    bool measures = step.action() == MEASURE;
    u32 count = step.count(), targets = step.size() - 2 * count, chunk_rows = chunk.length / norm.width;
    for_threads(count + targets, [&](u32 i) {
        // Each transfer has one source, and only one that is alone has targets.
        Place place{gpu::load_image(items + count + i)};
        u64 address = piece.address_of(place, chunk), factors = measures && i < count ? 0 : factors_in(piece, norm, place, chunk);
        if (i >= count) {
            memory.targets[i - count][0] = Location::of(address, place.kind() == MULTICAST ? Location::IS_MULTICAST : 0);
            memory.targets[i - count][1] = Location::of(factors, 0);
            return;
        }
        u32 part = Transfer{gpu::load_image(items + i)}.extent();
        memory.transfers[i] = {address, factors, (part * work.stride + chunk.position) / norm.width, (piece.size_of(part, chunk) >> work.element_shift) / norm.width};
    });
    gpu::barrier();

    u32 leaf_shift = 0;
    while (8u << leaf_shift < norm.width) leaf_shift++;
    bool is_aligned = norm.width % 8 == 0 && (norm.weight | norm.residual | work.buffers[INPUT] | work.buffers[OUTPUT]) % 16 == 0;
    bool fits_tile = 1u << max(leaf_shift, LEAST_LEAF_SHIFT) <= WideForm<F16>::DEPTH * gpu::READING_WARPS * gpu::WARP_SIZE;
    with_form(work.data_type, is_aligned && (fits_tile || !measures), [&](auto form) {
        Normalizer<decltype(form)> normalizer{form, piece, memory, norm, work.buffers[OUTPUT], gpu::cache_policy(chunk.is_one_of_many), targets};
        if (!measures) return normalizer.apply(memory.transfers, count, 0, chunk_rows);
#pragma unroll 1
        for (u32 i = 0, turn = 0; i < count; i++) {
            if constexpr (!decltype(form)::IS_WIDE) normalizer.measure_in_passes(memory.transfers[i], leaf_shift);
            else if constexpr (gpu::READING_WARPS != 0) normalizer.measure_in_registers(memory.transfers[i], max(leaf_shift, LEAST_LEAF_SHIFT), turn);
        }
    });
}

}  // namespace weftline
