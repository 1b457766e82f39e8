// The two steps that take the experts' rows back to their tokens, and add them up there.
#pragma once
#include "routing.hpp"

namespace weftline {

// A block's shared memory while it sends rows. A segment is the rows of one expert for one rank.
struct RowSender {
    static constexpr u32 ROWS = 256;
    ExpertOperands x;
    u64 sources[ROWS], targets[ROWS];
    // By rank and then expert: the rows of each segment that must be copied, and their running sums.
    u32 counts[2 * MOST_EXPERTS], sums[2 * MOST_EXPERTS + 1];
    Scan scan;
};

struct Segment {
    u32 start, count, position, unused;

    static INLINE Segment load(const ExpertOperands& x, u32 index) { return bit_cast<Segment>(gpu::load<Pair>(x.workspace + x.segments_at + 16 * index)); }
};

// The whole block calls this after a barrier. False if it has found a fault.
OUTLINE bool send_rows(const Piece& piece, RowSender& memory) {
    fetch_operands(piece, memory.x);
    const ExpertOperands& x = memory.x;
    u32 experts = expert_count(x, x.rank), segments = experts * x.ranks, size = x.width << piece.work.element_shift;
    bool failed = stamp_send(piece, x, true), is_wide = (piece.work.buffers[INPUT] | size) % 16 == 0;
    for_threads(segments, [&](u32 i) {
        u32 rank = i / experts;
        Segment segment = Segment::load(x, i);
        u64 view = view_for(piece, rank), workspace = workspace_of(x, rank);
        if (segment.count != 0 && segment.start + segment.count > x.rows) failed = reject(piece, TOO_MANY_ROWS, segment.start + segment.count, x.rows);
        memory.counts[i] = view != 0 ? 0 : segment.count;
        u32 expert = first_expert(x, x.rank) + i - rank * experts;
        if (piece.number == 0 && workspace != 0) gpu::store<u64>(workspace + x.lent_at + 8 * expert, view != 0 ? view + u64(segment.start) * size : 0);
    });
    if (gpu::barrier_any(failed)) return false;
    memory.scan.run(memory.counts, memory.sums, segments);

    for_threads(piece.number == 0 ? x.ranks : 0, [&](u32 rank) {
        auto start_of = [&](u32 owner) { return gpu::load<u32>(x.workspace + x.starts_at + 4 * first_expert(x, owner)); };
        u64 unit = workspace_of(x, rank) != 0 ? 0 : size, sent = memory.sums[rank * experts], received = start_of(rank);
        set_part(x.workspace + x.parts_at, 2 * x.ranks, rank, sent * unit, (memory.sums[(rank + 1) * experts] - sent) * unit);
        set_part(x.workspace + x.parts_at, 2 * x.ranks, x.ranks + rank, received * unit, (start_of(rank + 1) - received) * unit);
    });
    Range own = Range::of(piece, memory.sums[segments]);
    u32 tiles = divide_up(size, COPY_TILE);
#pragma unroll 1
    for (u32 first = own.start, count; first < own.end; first += count) {
        count = min(own.end - first, u32(RowSender::ROWS));
        for_threads(count, [&](u32 i) {
            u32 index = find_run(memory.sums, segments, first + i), row = first + i - memory.sums[index];
            Segment segment = Segment::load(x, index);
            u64 workspace = workspace_of(x, index / experts);
            memory.sources[i] = piece.work.buffers[INPUT] + u64(segment.start + row) * size;
            memory.targets[i] = workspace != 0 ? workspace + x.inbox_at + u64(segment.position + row) * size : x.workspace + x.outbox_at + u64(first + i) * size;
        });
        gpu::barrier();
        for_warps(count * tiles, [&](u32 unit) {
            u32 i = unit / tiles;
            copy_tile(memory.sources[i], size, unit - i * tiles, is_wide, 1, [&](u32) { return memory.targets[i]; });
        });
        gpu::barrier();
    }
    return true;
}

// A block's shared memory while it adds up rows. An entry is one choice of one token.
struct RowReceiver {
    static constexpr u32 ENTRIES = 1024;
    ExpertOperands x;
    u64 rows[ENTRIES];  // 0 for a choice that is skipped.
    float weights[ENTRIES];
};

// Writes the weighted sums of a tile's tokens.
template <typename Form>
INLINE void add_rows(Form form, const RowReceiver& memory, u64 output, u32 count) {
    constexpr u32 DEPTH = Form::IS_WIDE ? gpu::FOLD_DEPTH : 1, BREADTH = Form::IS_WIDE ? gpu::BREADTH : (gpu::BREADTH + 1) / 2;
    constexpr u32 STRIDE = 8 * gpu::WARP_SIZE;
    u32 width = memory.x.width, top_k = memory.x.top_k, tiles = divide_up(width, STRIDE * DEPTH);
    for_warps(count * tiles, [&](u32 unit) {
        u32 token = unit / tiles, at = (unit - token * tiles) * STRIDE * DEPTH + 8 * lane();
        float sums[DEPTH][8] = {};
#pragma unroll 1
        for (u32 first = token * top_k, end = first + top_k; first < end; first += BREADTH) {
            Octet octets[BREADTH][DEPTH];
#pragma unroll
            for (u32 k = 0; k < BREADTH; k++) {
                u64 row = first + k < end ? memory.rows[first + k] : 0;
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) octets[k][u] = load_octet(form, row, at + STRIDE * u, row != 0 ? width : 0, gpu::cache_policy(true));
            }
#pragma unroll
            for (u32 k = 0; k < BREADTH; k++) {
                // A row that is absent is zeroes with the weight 0, which changes no sum that started at +0.
                float weight = first + k < end ? memory.weights[first + k] : 0, values[8];
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) {
                    octets[k][u].decode(form.type, values);
#pragma unroll
                    for (u32 i = 0; i < 8; i++) sums[u][i] += weight * values[i];
                }
            }
        }
        u64 row = output + (u64(token) * width << element_shift(form.type));
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++)
            if (at + STRIDE * u < width) store_octet(form, row, at + STRIDE * u, width, Octet::encode(form.type, sums[u]), gpu::cache_policy(false));
    });
}

// The whole block calls this after a barrier, once it has the headers. False if it has found a fault.
OUTLINE bool receive_rows(const Piece& piece, RowReceiver& memory) {
    fetch_operands(piece, memory.x);
    const ExpertOperands& x = memory.x;
    u32 dispatched = gpu::load<u32>(x.workspace + x.starts_at + 4 * (x.experts + 1)), size = x.width << piece.work.element_shift;
    if (gpu::barrier_any(check_stamps(piece, x, true))) return false;
    if (dispatched != x.tokens) return gpu::thread_index() != 0 || !reject(piece, OTHER_TOKENS, x.tokens, dispatched);
    Range own = Range::of(piece, x.tokens);
#pragma unroll 1
    for (u32 first = own.start, count; first < own.end; first += count) {
        count = min(own.end - first, RowReceiver::ENTRIES / x.top_k);
        u64 output = piece.work.buffers[OUTPUT] + u64(first) * size, low_bits = output | size;
        for_threads(count * x.top_k, [&](u32 entry) {
            u32 route = gpu::load<u32>(x.workspace + x.routes_at + 4 * (first * x.top_k + entry)), expert = route >> INDEX_BITS;
            u32 weight = gpu::load<u32>(x.choices + 4 * (first * x.top_k + entry));
            u64 row = 0;
            if (route != NO_ROUTE) {
                u64 lent = gpu::load<u64>(x.workspace + x.lent_at + 8 * expert), start = gpu::load<u32>(x.workspace + x.starts_at + 4 * expert);
                row = (lent != 0 ? lent : x.workspace + x.inbox_at + start * size) + u64(route & INDEX_MASK) * size;
            }
            low_bits |= memory.rows[entry] = row;
            memory.weights[entry] = bit_cast<float>(row != 0 ? weight : 0);
        });
        bool is_wide = !gpu::barrier_any(low_bits % 16 != 0);
        with_form(piece.work.data_type, is_wide, [&](auto form) { add_rows(form, memory, output, count); });
        gpu::barrier();
    }
    return true;
}

}  // namespace weftline
