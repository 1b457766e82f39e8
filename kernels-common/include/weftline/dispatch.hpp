// The two steps that take tokens to their experts. No piece waits for another of its launch: each works out for itself
// how many tokens come before its own, or adds up the tallies of an earlier launch.
#pragma once
#include "handshake.hpp"
#include "routing.hpp"

namespace weftline {

// A block's shared memory while it sends tokens. An entry is one choice of one token.
struct TokenSender {
    static constexpr u32 ENTRIES = 512, TALLIES = 2 * MOST_EXPERTS;
    ExpertOperands x;
    // For each expert and then each rank: how many earlier tokens go there, and a bit for each token of this tile that does.
    u32 counts[TALLIES];
    union {
        u32 masks[TALLIES];
        float peaks[TALLIES];
    };
    // Each entry's rank above its expert, or NO_ROUTE. In the piece's own tiles, the later half has the entries' routes.
    u32 entries[2 * ENTRIES];
    // The record that an entry opens, or 0 if an earlier one of its token has the same rank. It is odd if the token is lent.
    u64 records[ENTRIES];
    Scan scan;

    // The bits that say whether an earlier entry of the token has the same expert, and the same rank.
    static constexpr u32 SAME_EXPERT = 1, SAME_RANK = 2;
    INLINE u32 repeats(u32 entry) const {
        u32 found = 0;
#pragma unroll 1
        for (u32 other = entry - entry % x.top_k; other < entry; other++) {
            u32 difference = entries[other] ^ entries[entry];
            found |= (difference == 0 ? SAME_EXPERT : 0) | (difference >> 16 == 0 ? SAME_RANK : 0);
        }
        return found;
    }

    // The box in which this rank's tokens reach `rank`, or wait for the network.
    INLINE u64 box_for(u32 rank) const {
        u64 workspace = workspace_of(x, rank);
        return workspace != 0 ? workspace + x.inbox_at + x.rank * x.box_size : x.workspace + x.outbox_at + rank * x.box_size;
    }
};

// Reads the choices of `count` tokens, and tallies them in the masks if they are the piece's own, and else in the counts.
// False, in every thread, if a choice is out of range.
INLINE bool tally_choices(const Piece& piece, TokenSender& memory, u32 first, u32 count, bool is_own) {
    const ExpertOperands& x = memory.x;
    bool failed = false;
    for_threads(count * x.top_k, [&](u32 entry) {
        u64 address = x.choices + (u64(first) * x.top_k + entry) * x.choice_size;
        u64 choice = x.choice_size == 8 ? gpu::load<u64>(address) : u64(i64(i32(gpu::load<u32>(address))));
        if (choice + 1 > x.experts) failed = reject(piece, NO_SUCH_EXPERT, first + entry / x.top_k, choice);
        memory.entries[entry] = choice < x.experts ? u32(choice) | rank_of(x, choice) << 16 : NO_ROUTE;
    });
    for_threads(is_own ? x.experts + x.ranks : 0, [&](u32 tally) { memory.masks[tally] = 0; });
    if (gpu::barrier_any(failed)) return false;
    for_threads(count * x.top_k, [&](u32 entry) {
        u32 chosen = memory.entries[entry];
        if (chosen == NO_ROUTE) return;
        u32 repeats = memory.repeats(entry), step = is_own ? 1 << entry / x.top_k : 1, *tallies = is_own ? memory.masks : memory.counts;
        if (!(repeats & TokenSender::SAME_EXPERT)) gpu::count_shared(tallies[chosen & 0xffff], step);
        if (!(repeats & TokenSender::SAME_RANK)) gpu::count_shared(tallies[x.experts + (chosen >> 16)], step);
    });
    gpu::barrier();
    return true;
}

// Gives a tile's tokens their routes and their records, and adds them to the counts. True, in every thread, if any record
// needs a copy of its token.
INLINE bool open_records(const Piece& piece, TokenSender& memory, u32 first, u32 count) {
    const ExpertOperands& x = memory.x;
    bool copies = false;
    u32* routes = memory.entries + TokenSender::ENTRIES;
    for_threads(count * x.top_k, [&](u32 entry) {
        u32 chosen = memory.entries[entry], route = NO_ROUTE, repeats = ~0u, earlier = (1u << entry / x.top_k) - 1;
        auto index = [&](u32 tally) { return memory.counts[tally] + gpu::count_ones(memory.masks[tally] & earlier); };
        if (chosen != NO_ROUTE) route = (chosen & 0xffff) << INDEX_BITS | index(chosen & 0xffff), repeats = memory.repeats(entry);
        gpu::store<u32>(x.workspace + x.routes_at + 4 * (first * x.top_k + entry), route);
        routes[entry] = repeats & TokenSender::SAME_EXPERT ? NO_ROUTE : route;
        u32 rank = chosen >> 16;
        memory.records[entry] = 0;
        if (repeats & TokenSender::SAME_RANK) return;
        u64 record = memory.box_for(rank) + x.head_size + u64(index(x.experts + rank)) * x.record_size, view = view_for(piece, rank);
        gpu::store<u64>(record + x.record_routes - 8, view == 0 ? 0 : view + (u64(first + entry / x.top_k) * x.width << piece.work.element_shift));
        memory.records[entry] = record + (view != 0), copies |= view == 0;
    });
    copies = gpu::barrier_any(copies);
    for_threads(x.experts + x.ranks, [&](u32 tally) { memory.counts[tally] += gpu::count_ones(memory.masks[tally]); });
    for_threads(count * x.top_k * x.top_k, [&](u32 item) {
        u32 entry = item / x.top_k, k = item - entry * x.top_k;
        if (u64 record = memory.records[entry] & ~1ull) gpu::store<u32>(record + x.record_routes + 4 * k, routes[entry - entry % x.top_k + k]);
    });
    return copies;
}

// Writes a tile's tokens to their records as E4M3. A first pass finds the peak of every eight elements.
template <typename Form>
INLINE void quantise_tokens(Form form, TokenSender& memory, u64 tokens, u32 count) {
    constexpr u32 GROUP = SCALE_GROUP / 8;
    const ExpertOperands& x = memory.x;
    u32 octets = divide_up(x.width, SCALE_GROUP) * GROUP, size = x.width << element_shift(form.type);
#pragma unroll 1
    for (u32 pass = 0, first = 0; first < count * octets; first += pass * TokenSender::TALLIES, pass ^= 1) {
        gpu::barrier();
        for_threads(min(count * octets - first, u32(TokenSender::TALLIES)), [&](u32 i) {
            u32 token = (first + i) / octets, at = 8 * (first + i - token * octets);
            float values[8], peak = 0;
            load_octet(form, tokens + u64(token) * size, at, x.width, gpu::cache_policy(pass == 1)).decode(form.type, values);
            if (pass == 0) {
#pragma unroll
                for (u32 e = 0; e < 8; e++) peak = gpu::greater_of(peak, magnitude(values[e]));
                memory.peaks[i] = peak;
                return;
            }
#pragma unroll 4
            for (u32 other = 0; other < GROUP; other++) peak = gpu::greater_of(peak, memory.peaks[i / GROUP * GROUP + other]);
            float scale = scale_for(peak);
            u64 codes = quantise(values, gpu::divide(1.0f, scale));
#pragma unroll 1
            for (u32 k = 0; k < x.top_k && at < x.width; k++) {
                u64 record = memory.records[token * x.top_k + k];
                // A record has room for the rest of a ragged word.
                if (record != 0) gpu::store<u64>(record + at, codes);
                if (record != 0 && at % SCALE_GROUP == 0) gpu::store<u32>(record + x.record_scales + at / SCALE_GROUP * 4, Float32::encode(scale));
            }
        });
    }
}

// The last piece has counted all tokens. It writes the boxes' heads, and what this rank's later launches need.
INLINE void close_boxes(TokenSender& memory) {
    const ExpertOperands& x = memory.x;
    u32* starts = memory.masks;
    memory.scan.run(memory.counts, starts, x.experts);
    for_threads(x.experts + 2, [&](u32 i) { gpu::store<u32>(x.workspace + x.starts_at + 4 * i, i <= x.experts ? starts[i] : x.tokens); });
    for_threads(x.experts, [&](u32 expert) {
        u32 rank = rank_of(x, expert);
        gpu::store<u64>(memory.box_for(rank) + 8 * (1 + expert - first_expert(x, rank)), memory.counts[expert] | u64(starts[expert]) << 32);
    });
    for_threads(x.ranks, [&](u32 rank) {
        u64 records = memory.counts[x.experts + rank], size = workspace_of(x, rank) != 0 ? 0 : x.head_size + records * x.record_size;
        gpu::store<u64>(memory.box_for(rank), records);
        set_part(x.workspace + x.parts_at, 2 * x.ranks, rank, rank * x.box_size, size);
        set_part(x.workspace + x.parts_at, 2 * x.ranks, x.ranks + rank, rank * x.box_size, 0);
    });
}

// The whole block calls this after a barrier, to send the tokens or only to tally them. False if it has found a fault.
OUTLINE bool send_tokens(const Piece& piece, TokenSender& memory, bool only_counts) {
    fetch_operands(piece, memory.x);
    const ExpertOperands& x = memory.x;
    Range own = Range::of(piece, x.tokens);
    u32 size = x.width << piece.work.element_shift, tiles = divide_up(size, COPY_TILE);
    bool is_wide = (piece.work.buffers[INPUT] | size) % 16 == 0;
    u32 tallies = x.experts + x.ranks, counted = x.tallies_at != 0 && !only_counts ? piece.number : 0, sent = only_counts ? own.end : own.start;
    auto tally_at = [&](u32 number, u32 tally) { return x.workspace + x.tallies_at + 4 * (number * tallies + tally); };
    for_threads(tallies, [&](u32 tally) {
        u32 sum = 0;
#pragma unroll 16
        for (u32 earlier = 0; earlier < counted; earlier++) sum += gpu::load<u32>(tally_at(earlier, tally));
        memory.counts[tally] = sum;
    });
#pragma unroll 1
    for (u32 first = x.tallies_at != 0 ? own.start : 0, count; first < own.end; first += count) {
        // A tile of the piece's own tokens has a bit of a mask for each.
        bool is_own = first >= sent;
        count = is_own ? min(own.end - first, min(TokenSender::ENTRIES / x.top_k, 32u)) : min(sent - first, 2 * TokenSender::ENTRIES / x.top_k);
        if (!tally_choices(piece, memory, first, count, is_own)) return false;
        if (!is_own) continue;
        bool copies = open_records(piece, memory, first, count) && x.record_scales == 0;
        u64 tokens = piece.work.buffers[INPUT] + u64(first) * size;
        if (x.record_scales != 0) with_form(piece.work.data_type, is_wide, [&](auto form) { quantise_tokens(form, memory, tokens, count); });
        for_warps(copies ? count * tiles : 0, [&](u32 unit) {
            u32 token = unit / tiles;
            copy_tile(tokens + u64(token) * size, size, unit - token * tiles, is_wide, x.top_k, [&](u32 k) {
                u64 record = memory.records[token * x.top_k + k];
                return record & 1 ? 0 : record;
            });
        });
        gpu::barrier();
    }
    if (only_counts) return for_threads(tallies, [&](u32 tally) { gpu::store<u32>(tally_at(piece.number, tally), memory.counts[tally]); }), true;
    if (piece.number + 1 == piece.work.pieces) close_boxes(memory);
    return !stamp_send(piece, x, false);
}

// A block's shared memory while it receives tokens. A segment is the rows of one expert from one rank.
struct TokenReceiver {
    static constexpr u32 RECORDS = 128, ENTRIES = MOST_EXPERTS;
    ExpertOperands x;
    u64 records[RECORDS];  // Or, for a token that is lent, where that lies.
    // The segments' counts at first, and then each expert's first row.
    u32 starts[2 * MOST_EXPERTS + 1];
    // The running sums of the segments, by expert and then rank, and those of the ranks' records.
    u32 segment_sums[2 * MOST_EXPERTS + 1], record_sums[MOST_EXPERTS + 1];
    // Counts for the shorter sums at first, and then the row of each entry of a tile's records, or NO_ROUTE.
    u32 rows[ENTRIES];
    Scan scan;

    INLINE u64 box_from(u32 rank) const { return x.workspace + x.inbox_at + rank * x.box_size; }
    INLINE u32 rows_of(u32 expert) const { return segment_sums[(expert + 1) * x.ranks] - segment_sums[expert * x.ranks]; }
    INLINE u32 start_of(u32 expert, u32 rank) const { return starts[expert] + segment_sums[expert * x.ranks + rank] - segment_sums[expert * x.ranks]; }
};

// Works out where the segments lie. False, in every thread, if they do not fit.
INLINE bool place_segments(const Piece& piece, TokenReceiver& memory, u32 experts) {
    const ExpertOperands& x = memory.x;
    // The last threads start, so that these loads are on their way together with those of the stamps.
#pragma unroll 1
    for (u32 i = my_slot(); i < (experts + 1) * x.ranks; i += gpu::thread_count()) {
        u32 count = gpu::load<u32>(memory.box_from(i % x.ranks) + 8 * (i / x.ranks));
        (i < x.ranks ? memory.rows[i] : memory.starts[i - x.ranks]) = count;
    }
    if (gpu::barrier_any(check_stamps(piece, x, false))) return false;
    memory.scan.run(memory.starts, memory.segment_sums, experts * x.ranks);
    memory.scan.run(memory.rows, memory.record_sums, x.ranks);
    for_threads(experts, [&](u32 e) { memory.rows[e] = x.rows_per_expert != 0 ? x.rows_per_expert : divide_up(memory.rows_of(e), x.align) * x.align; });
    memory.scan.run(memory.rows, memory.starts, experts);

    bool failed = false;
    for_threads(experts, [&](u32 e) {
        u32 count = memory.rows_of(e), end = memory.starts[e] + count;
        if (count > memory.rows[e]) failed = reject(piece, EXPERT_OVERFLOWS, first_expert(x, x.rank) + e, count);
        // Only the last expert that has rows reports, so that the error gives all that is needed.
        bool is_last = count != 0 && memory.segment_sums[(e + 1) * x.ranks] == memory.segment_sums[experts * x.ranks];
        if (is_last && end > x.rows) failed = reject(piece, TOO_MANY_ROWS, end, x.rows);
    });
    if (gpu::barrier_any(failed)) return false;
    if (piece.number != 0) return true;
    for_threads(experts, [&](u32 e) { gpu::store<u32>(x.counts + 4 * e, memory.rows_of(e)); });
    for_threads(experts * x.ranks, [&](u32 i) {
        u32 rank = i / experts, e = i - rank * experts;
        u64 head = gpu::load<u64>(memory.box_from(rank) + 8 * (1 + e));
        gpu::store<Pair>(x.workspace + x.segments_at + 16 * i, {memory.start_of(e, rank) | head << 32, head >> 32});
    });
    return true;
}

// The whole block calls this after a barrier, once it has the headers. False if it has found a fault.
OUTLINE bool receive_tokens(const Piece& piece, TokenReceiver& memory) {
    fetch_operands(piece, memory.x);
    const ExpertOperands& x = memory.x;
    u32 lowest = first_expert(x, x.rank), experts = expert_count(x, x.rank);
    if (!place_segments(piece, memory, experts)) return false;

    Range own = Range::of(piece, memory.record_sums[x.ranks]);
    u32 row_size = x.record_scales != 0 ? x.width : x.width << piece.work.element_shift, row_tiles = divide_up(row_size, COPY_TILE);
    u32 scales_size = x.record_scales != 0 ? 4 * divide_up(x.width, SCALE_GROUP) : 0, tiles = row_tiles + divide_up(scales_size, COPY_TILE);
#pragma unroll 1
    for (u32 first = own.start, count; first < own.end; first += count) {
        count = min(own.end - first, min(TokenReceiver::ENTRIES / x.top_k, u32(TokenReceiver::RECORDS)));
        for_threads(count * x.top_k, [&](u32 entry) {
            u32 i = entry / x.top_k, k = entry - i * x.top_k, rank = find_run(memory.record_sums, x.ranks, first + i);
            u64 record = memory.box_from(rank) + x.head_size + u64(first + i - memory.record_sums[rank]) * x.record_size;
            u64 lent = gpu::load<u64>(record + x.record_routes - 8);
            u32 route = gpu::load<u32>(record + x.record_routes + 4 * k), e = (route >> INDEX_BITS) - lowest;
            memory.rows[entry] = e < experts ? memory.start_of(e, rank) + (route & INDEX_MASK) : NO_ROUTE;
            if (k == 0) memory.records[i] = lent != 0 ? lent : record;
        });
        gpu::barrier();
        // A token that lies outside the workspace stays in the cache, since other ranks may read it too.
        for_warps(count * tiles, [&](u32 unit) {
            u32 i = unit / tiles, tile = unit - i * tiles;
            bool is_row = tile < row_tiles;
            u32 size = is_row ? row_size : scales_size;
            u64 buffer = is_row ? piece.work.buffers[OUTPUT] : x.scales;
            copy_tile(memory.records[i] + (is_row ? 0 : x.record_scales), size, is_row ? tile : tile - row_tiles, (buffer | size | memory.records[i]) % 16 == 0, x.top_k, [&](u32 k) {
                u32 row = memory.rows[i * x.top_k + k];
                return row == NO_ROUTE ? 0 : buffer + u64(row) * size;
            }, memory.records[i] - x.workspace < x.outbox_at);
        });
        gpu::barrier();
    }
    return true;
}

}  // namespace weftline
