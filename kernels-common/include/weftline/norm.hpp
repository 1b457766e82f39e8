// The step that applies RMSNorm to whole rows. Where it can, a block measures rows in its registers. Otherwise a first pass
// measures them, and a second reads them again, from the cache. Rows that another rank has measured get only the second.
#pragma once
#include "row_tile.hpp"
#include "transfer.hpp"

namespace weftline {

// One source's chunk. The sources of a sum follow each other.
struct NormRows {
    u64 source;
    u64 factors;  // The address of its factors, if another rank has measured it.
    u64 offset;   // Where it lies in the call's buffers, in elements.
    u32 length;
};

// A block's shared memory during the step.
struct NormMemory {
    NormOperands norm;
    NormRows transfers[MOST_NORMS];
    // Where the first row of the chunk goes at each target, and where its factors do.
    Location targets[MAX_LOCAL_RANKS][2];
    u32 terms, target_count, leaf_shift;  // Terms are the sources of each transfer.
    bool is_streamed;
    Factors factors[TILE_ROWS];
    union {
        RowSums sums;
        TilePartials partials[2];
    };
};

// Whether the output is quantised. Wide forms have code for each case, so that neither pays for the other.
template <bool IS_SCALED>
struct KnownScaling {
    static INLINE bool is_scaled(const NormOperands&) { return IS_SCALED; }
};

struct AnyScaling {
    static INLINE bool is_scaled(const NormOperands& norm) { return norm.scaling != UNSCALED; }
};

// One chunk, whose elements are numbered from its start. The fields are copies, since every store makes the compiler read
// shared memory again.
template <typename Form, typename Scaling>
struct NormChunk {
    Form form;
    u64 source, residual, output, weight, streamed;
    u32 width;
    float bias;
    bool is_scaled;

    INLINE NormChunk(Form form, const Piece& piece, const NormMemory& memory, const NormRows& rows) : form(form) {
        const NormOperands& norm = memory.norm;
        u64 start = rows.offset << element_shift(form.type);
        is_scaled = Scaling::is_scaled(norm), width = norm.width, bias = bit_cast<float>(norm.bias);
        source = rows.source, residual = norm.residual != 0 ? norm.residual + start : 0, weight = norm.weight;
        output = piece.work.buffers[OUTPUT] + (is_scaled ? rows.offset : start), streamed = gpu::cache_policy(memory.is_streamed);
    }

    // Eight elements from `at` on, in a row that stops at `end`. With an end of 0 they are zeroes.
    INLINE Octet load_source(u32 at, u32 end) const { return load_octet(form, source, at, end, gpu::cache_policy(false)); }
    INLINE Octet load_residual(u32 at, u32 end) const { return load_octet(form, residual, at, residual != 0 ? end : 0, streamed); }
    INLINE Octet load_weights(u32 column, bool wanted) const { return load_octet(form, weight, column, wanted ? width : 0, gpu::cache_policy(false)); }

    // Several such loads of the sum of `terms` sources, which is rounded as that of a move.
    template <u32 DEPTH>
    INLINE void load_sums(const NormRows* sources, u32 terms, const u32 (&at)[DEPTH], u32 end, Octet (&octets)[DEPTH]) const {
        constexpr u32 BREADTH = Form::IS_WIDE ? 2 : 1;
        float sums[DEPTH][8], values[8];
#pragma unroll
        for (u32 i = 0; i < 8 * DEPTH; i++) sums[i / 8][i % 8] = -0.0f;
#pragma unroll 1
        for (u32 first = 0; first < terms; first += BREADTH) {
            Octet data[BREADTH][DEPTH];
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) {
                u32 term = first + i / DEPTH;
                data[i / DEPTH][i % DEPTH] = load_octet(form, sources[min(term, terms - 1)].source, at[i % DEPTH], term < terms ? end : 0, gpu::cache_policy(false));
            }
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) {
                if (first + i / DEPTH >= terms || at[i % DEPTH] >= end) continue;
                data[i / DEPTH][i % DEPTH].decode(form.type, values);
#pragma unroll
                for (u32 e = 0; e < 8; e++) sums[i % DEPTH][e] += values[e];
            }
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) octets[u] = Octet::encode(form.type, sums[u]);
    }

    // The new residual, from memory.
    INLINE Octet load_new(const NormRows* sources, u32 terms, u32 at, u32 end) const {
        Octet sum[1];
        return load_sums(sources, terms, {at}, end, sum), add(sum[0], load_residual(at, end));
    }

    // The new residual.
    INLINE Octet add(Octet sum, Octet old) const {
        if (residual == 0) return sum;
        float a[8], b[8];
        sum.decode(form.type, a), old.decode(form.type, b);
#pragma unroll
        for (u32 i = 0; i < 8; i++) a[i] += b[i];
        return Octet::encode(form.type, a);
    }

    // The squares of the new residual, or with `weights` its peak.
    INLINE float leaf_of(Octet octet, const Octet* weights = nullptr) const {
        float values[8], gains[8];
        octet.decode(form.type, values);
        if (weights == nullptr) return squares_of(values);
        return weights->decode(form.type, gains), weighted_peak_of(values, gains, bias);
    }

    // Gives a target the new residual.
    INLINE void share(const Piece& piece, Location target, u32 at, u32 end, Octet octet) const {
        if (!target.is_multicast()) return store_octet(form, target.address(), at, end, octet, gpu::cache_policy(false));
        u64 address = target.address() + (at << element_shift(form.type));
        multicast::store(piece, address, Pair{octet.words[0], octet.words[1]});
        if (form.type == F32 && at + 4 < end) multicast::store(piece, address + 16, Pair{octet.words[2], octet.words[3]});
    }

    // Writes the new residual and the output.
    INLINE void write(u32 at, u32 end, Octet octet, Octet weights, Factors factors) const {
        if (residual != 0) store_octet(form, residual, at, end, octet, streamed);
        float values[8], gains[8];
        octet.decode(form.type, values), weights.decode(form.type, gains);
        factors.apply(values, gains, bias);
        if (!is_scaled) return store_octet(form, output, at, end, Octet::encode(form.type, values), streamed);
        u64 codes = quantise(values, gpu::divide(1.0f, factors.scale));
        if (Form::IS_WIDE || (at + 8 <= end && (output + at) % 8 == 0)) gpu::store<u64>(output + at, codes);
        else store_ragged(output + at, min(end - at, 8u), codes);
    }
};

// One thread gives a row's factors to the targets, and writes its scale if that is a result.
INLINE void note_factors(const Piece& piece, const NormMemory& memory, const NormRows& rows, u32 row, Factors factors) {
#pragma unroll 1
    for (u32 t = 0; t < memory.target_count; t++) {
        u64 address = memory.targets[t][1].address() + sizeof(Factors) * row;
        if (memory.targets[t][0].is_multicast()) multicast::store(piece, address, bit_cast<u64>(factors));
        else gpu::store<u64>(address, bit_cast<u64>(factors));
    }
    if (memory.norm.scaling == SCALE_PER_ROW) gpu::store<u32>(memory.norm.scales + 4 * (rows.offset / memory.norm.width + row), Float32::encode(factors.scale));
}

// The second pass over `count` rows from `first` on, of each of `transfers`. Warps take tiles of a row in turn.
template <typename Scaling, typename Form>
OUTLINE void apply_rows(Form form, const Piece& piece, const NormMemory& memory, const NormRows* all, u32 transfers, u32 first, u32 count) {
    constexpr u32 DEPTH = Form::DEPTH, STRIDE = 8 * gpu::WARP_SIZE;
    u32 width = memory.norm.width, tiles = divide_up(width, STRIDE * DEPTH);
    for_warps(transfers * count * tiles, [&](u32 unit) {
        u32 number = unit / tiles, transfer = number / count, row = first + number - transfer * count;
        u32 column = (unit - number * tiles) * STRIDE * DEPTH + 8 * lane(), at = row * width + column, end = (row + 1) * width;
        const NormRows& rows = all[transfer];
        if (end > rows.length || column >= width) return;
        NormChunk<Form, Scaling> chunk(form, piece, memory, rows);
        // Wide rows come here only once another rank has measured them.
        bool is_own = !Form::IS_WIDE && rows.factors == 0;
        Factors factors = is_own ? memory.factors[row - first] : bit_cast<Factors>(gpu::load<u64>(rows.factors + sizeof(Factors) * row));
        Octet octets[DEPTH], weights[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) octets[u] = chunk.load_source(at + STRIDE * u, is_own ? 0 : end), weights[u] = chunk.load_weights(column + STRIDE * u, true);
        if (is_own) octets[0] = chunk.load_new(&rows, memory.terms, at, end);
#pragma unroll 1
        for (u32 t = 0; is_own && t < memory.target_count; t++) chunk.share(piece, memory.targets[t][0], at, end, octets[0]);
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at + STRIDE * u < end) chunk.write(at + STRIDE * u, end, octets[u], weights[u], factors);
        if ((is_own || chunk.is_scaled) && column == 0) note_factors(piece, memory, rows, row, factors);
    });
}

// Both passes, for any rows. A leaf is eight elements.
OUTLINE void measure_in_passes(AnyForm form, const Piece& piece, NormMemory& memory, const NormRows& rows) {
    const NormOperands& norm = memory.norm;
    u32 passes = norm.scaling == SCALE_PER_ROW ? 2 : 1, shift = memory.leaf_shift, total = rows.length / norm.width;
#pragma unroll 1
    for (u32 first = 0, count; first < total; first += count) {
        count = min(total - first, min(LEAVES >> shift, TILE_ROWS));
#pragma unroll 1
        for (u32 pass = 0; pass < passes; pass++) {
            for_threads(count << shift, [&](u32 leaf) {
                NormChunk<AnyForm, AnyScaling> chunk(form, piece, memory, rows);
                u32 start = (first + (leaf >> shift)) * norm.width, column = 8 * (leaf & ((1 << shift) - 1)), end = start + norm.width;
                Octet octet = chunk.load_new(&rows, memory.terms, start + column, end), weights = chunk.load_weights(column, pass == 1);
                memory.sums[leaf] = pass == 1 ? chunk.leaf_of(octet, &weights) : chunk.leaf_of(octet);
            });
            memory.sums.fold(count, shift, pass == 1, [&](u32 row, float result) {
                // Between the passes, a row's factor holds its sum of squares.
                Factors& factors = memory.factors[row];
                if (pass == 0) factors.factor = result;
                if (pass + 1 == passes) factors = Factors::of(norm, factors.factor, result, given_scale(norm));
            });
            gpu::barrier();
        }
        apply_rows<AnyScaling>(form, piece, memory, &rows, 1, first, count);
        gpu::barrier();
    }
}

// Both passes at once, for the tile that starts at the row `first`. It is a function of its own, since a loop around it
// would keep more in registers than they hold.
template <typename Scaling, typename Form>
OUTLINE void measure_tile(Form form, const Piece& piece, NormMemory& memory, const NormRows& rows, u32 first, TilePartials& partials) {
    constexpr u32 DEPTH = Form::DEPTH;
    using Tile = RowTile<DEPTH>;
    NormChunk<Form, Scaling> chunk(form, piece, memory, rows);
    u32 shift = max(memory.leaf_shift, LEAST_LEAF_SHIFT), end = rows.length, at[DEPTH];
    auto leaf = [](u32 u) { return gpu::thread_index() + u * gpu::thread_count(); };
    auto column = [&](u32 u) { return 8 * (leaf(u) & ((1 << shift) - 1)); };
    bool has_scales = chunk.is_scaled && memory.norm.scaling == SCALE_PER_ROW;
    float leaves[DEPTH], given = chunk.is_scaled ? given_scale(memory.norm) : 0;
    Octet octets[DEPTH], others[DEPTH];
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) {
        // A wide row is whole leaves, so one that is not there can lie at the chunk's end.
        at[u] = column(u) < chunk.width ? (first + (leaf(u) >> shift)) * chunk.width + column(u) : end;
        if (at[u] < end && chunk.residual != 0 && lane() % 8 == 0) gpu::prefetch(chunk.residual + 2 * at[u]);
    }
    chunk.load_sums(&rows, memory.terms, at, end, octets);
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) others[u] = chunk.load_residual(at[u], end);
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) {
        leaves[u] = at[u] < end ? chunk.leaf_of(octets[u] = chunk.add(octets[u], others[u])) : 0;
        others[u] = chunk.load_weights(column(u), at[u] < end);
    }
    Tile::template post<false>(partials, leaves);
    if (has_scales) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) leaves[u] = chunk.leaf_of(octets[u], &others[u]);
        Tile::template post<true>(partials, leaves);
    }
#pragma unroll 1
    for (u32 t = 0, targets = memory.target_count; t < targets; t++) {
        Location target = memory.targets[t][0];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at[u] < end) chunk.share(piece, target, at[u], end, octets[u]);
    }
    gpu::barrier();

    float peak = has_scales ? Tile::template total<true>(partials, shift) : 0;
    Factors of_lane = Factors::of(memory.norm, Tile::template total<false>(partials, shift), peak, given);
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) {
        Factors factors{Tile::for_leaf(of_lane.factor, u), has_scales ? Tile::for_leaf(of_lane.scale, u) : given};
        if (at[u] < end) chunk.write(at[u], end, octets[u], others[u], factors);
    }
    // In the last warp, which short tiles leave idle, the lane that has a row's first leaves notes its factors.
    u32 lane_leaf = lane() * Tile::PER_LANE * gpu::WARP_SIZE, row = first + (lane_leaf >> shift);
    if (warp() + 1 == warps() && lane_leaf < DEPTH * gpu::thread_count() && lane_leaf % (1 << shift) == 0 && row * chunk.width < end)
        note_factors(piece, memory, rows, row, of_lane);
}

// The whole block calls this after a barrier.
INLINE void normalize(const Piece& piece, NormMemory& memory, Step step, const u64* items, Chunk chunk) {
    fetch_operands(piece, memory.norm);
    const NormOperands& norm = memory.norm;
    const Work& work = piece.work;
    bool measures = step.action() == MEASURE;
    u32 count = step.count(), places = step.size() - count, terms = Transfer{gpu::load_image(items)}.sources(), sources = count * terms;
    for_threads(places, [&](u32 i) {
        // Only a transfer that is alone has targets, or several sources.
        Place place{gpu::load_image(items + count + i)};
        u32 slot = Piece::slot_of(place, chunk), part = Transfer{gpu::load_image(items + min(i, count - 1))}.extent();
        u64 address = piece.address_of(place, chunk), scratch = address - slot * (chunk.length << work.element_shift);
        u64 factors = scratch + (norm.factors_at + sizeof(Factors) * slot * norm.chunk_rows);
        if (i < sources) memory.transfers[i] = {address, measures ? 0 : factors, part * work.stride + chunk.position, piece.size_of(part, chunk) >> work.element_shift};
        else memory.targets[i - sources][0] = Location::of(address, place.kind() == MULTICAST ? Location::IS_MULTICAST : 0), memory.targets[i - sources][1] = Location::of(factors, 0);
    });
    if (gpu::thread_index() + 1 == gpu::thread_count()) {
        memory.terms = terms, memory.target_count = places - sources, memory.is_streamed = chunk.is_one_of_many;
        u32 shift = 0;
        while (8u << shift < norm.width) shift++;
        memory.leaf_shift = shift;
    }
    gpu::barrier();

    constexpr u32 TILE_LEAVES = WideForm<F16>::DEPTH * gpu::READING_WARPS * gpu::WARP_SIZE;
    bool is_aligned = norm.width % 8 == 0 && (norm.weight | norm.residual | work.buffers[INPUT] | work.buffers[OUTPUT]) % 16 == 0;
    auto run = [&](auto form, auto scaling) {
        if (!measures) return apply_rows<decltype(scaling)>(form, piece, memory, memory.transfers, count, 0, norm.chunk_rows);
#pragma unroll 1
        for (u32 i = 0, turn = 0; i < count; i++) {
            const NormRows& rows = memory.transfers[i];
            if constexpr (!decltype(form)::IS_WIDE) {
                measure_in_passes(form, piece, memory, rows);
            } else if constexpr (TILE_LEAVES != 0) {
#pragma unroll 1
                for (u32 first = 0; first * norm.width < rows.length; first += TILE_LEAVES >> max(memory.leaf_shift, LEAST_LEAF_SHIFT))
                    measure_tile<decltype(scaling)>(form, piece, memory, rows, first, memory.partials[turn ^= 1]);
            }
        }
    };
    with_form(work.data_type, is_aligned && (!measures || norm.width <= 8 * TILE_LEAVES), [&](auto form) {
        if constexpr (!decltype(form)::IS_WIDE) run(form, AnyScaling{});
        else if (norm.scaling == UNSCALED) run(form, KnownScaling<false>{});
        else run(form, KnownScaling<true>{});
    });
}

}  // namespace weftline
