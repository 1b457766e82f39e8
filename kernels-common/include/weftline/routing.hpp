// What the steps that move rows by counts in device memory share. hal-core's `exec::operands` has their memory's layout.
#pragma once
#include "rows.hpp"

namespace weftline {

constexpr u32 NO_ROUTE = ~0u, INDEX_MASK = (1 << INDEX_BITS) - 1;

// Stops the session's work because of what the step has read. Returns true, for the caller's `failed`.
INLINE bool reject(const Piece& piece, BadData what, u64 first, u64 second) {
    return report(piece.channel(), BAD_DATA, NOBODY, what, first, second), true;
}

// The piece's share of `count` things.
struct Range {
    u32 start, end;

    static INLINE Range of(const Piece& piece, u32 count) {
        u32 each = count / piece.work.pieces, more = count % piece.work.pieces;
        return {piece.number * each + min(piece.number, more), (piece.number + 1) * each + min(piece.number + 1, more)};
    }
};

INLINE u32 first_expert(const ExpertOperands& x, u32 rank) { return rank * x.experts / x.ranks; }
INLINE u32 expert_count(const ExpertOperands& x, u32 rank) { return first_expert(x, rank + 1) - first_expert(x, rank); }
INLINE u32 rank_of(const ExpertOperands& x, u32 expert) { return ((expert + 1) * x.ranks - 1) / x.experts; }

// The address of a rank's workspace, or 0 if that rank is in another domain.
INLINE u64 workspace_of(const ExpertOperands& x, u32 rank) { return gpu::load<u64>(x.workspace + 8 * rank); }

// Where a workspace has the stamp of the last send of `rank`. The rank after the last stands for this rank's last receive.
INLINE u64 stamp_at(const ExpertOperands& x, u64 workspace, u32 rank) { return workspace + 8 * (x.ranks + rank); }

// The block's threads give every linked rank the stamp of this send. True if this thread has found a fault.
INLINE bool stamp_send(const Piece& piece, const ExpertOperands& x, bool is_rows) {
    bool failed = false;
    for_threads(piece.number == 0 ? x.ranks : 0, [&](u32 rank) {
        u64 received = gpu::load<u64>(stamp_at(x, x.workspace, x.ranks)), workspace = workspace_of(x, rank);
        if (rank == x.rank && gpu::load<u64>(stamp_at(x, x.workspace, rank)) != received) failed = reject(piece, OUT_OF_TURN, rank, 0);
        if (workspace != 0) gpu::store<u64>(stamp_at(x, workspace, x.rank), (received | 1) + 1 + is_rows);
    });
    return failed;
}

// The block's threads check that every linked rank has made the send that this step receives. True if this thread has
// found a fault.
INLINE bool check_stamps(const Piece& piece, const ExpertOperands& x, bool is_rows) {
    bool failed = false;
    for_threads(x.ranks, [&](u32 rank) {
        u64 own = gpu::load<u64>(stamp_at(x, x.workspace, x.rank)), theirs = gpu::load<u64>(stamp_at(x, x.workspace, rank));
        bool keeps_count = piece.number == 0 && rank == x.rank, is_linked = workspace_of(x, rank) != 0;
        bool is_old = keeps_count && gpu::load<u64>(stamp_at(x, x.workspace, x.ranks)) == own;
        if (is_old || (is_linked && (theirs != own || (own & 1) != is_rows))) failed = reject(piece, OUT_OF_TURN, theirs < own ? rank : x.rank, 0);
        if (keeps_count) gpu::store<u64>(stamp_at(x, x.workspace, x.ranks), own);
    });
    return failed;
}

// The address at which `rank` can read the input of a send itself, or 0.
INLINE u64 view_for(const Piece& piece, u32 rank) { return gpu::load_image(operand_words(piece) + (sizeof(ExpertOperands) / 8 + rank)); }

// Writes a part in a table of `parts` parts.
INLINE void set_part(u64 table, u32 parts, u32 part, u64 offset, u64 count) {
    gpu::store<u64>(table + 8 * part, offset);
    gpu::store<u64>(table + 8 * (parts + part), count);
}

// Running sums of up to 2 * MOST_EXPERTS counts. It lies in shared memory.
struct Scan {
    static constexpr u32 GROUP = 32;
    u32 totals[2 * MOST_EXPERTS / GROUP];

    // Sets `sums[i]` to the sum of the counts before `i`, up to and including `i = length`. The whole block calls this.
    INLINE void run(const u32* counts, u32* sums, u32 length) {
        auto add = [](const u32* values, u32 count) {
            u32 sum = 0;
#pragma unroll 4
            for (u32 i = 0; i < count; i++) sum += values[i];
            return sum;
        };
        gpu::barrier();
        for_threads(length / GROUP, [&](u32 group) { totals[group] = add(counts + group * GROUP, GROUP); });
        gpu::barrier();
        for_threads(length + 1, [&](u32 i) { sums[i] = add(totals, i / GROUP) + add(counts + i / GROUP * GROUP, i % GROUP); });
        gpu::barrier();
    }
};

// Which of `length` runs holds `item`, given their running sums.
INLINE u32 find_run(const u32* sums, u32 length, u32 item) {
    u32 low = 0;
    for (u32 high = length; high - low > 1;) {
        u32 middle = (low + high) / 2;
        if (sums[middle] <= item) low = middle;
        else high = middle;
    }
    return low;
}

// The bytes of a row that a warp copies at once.
constexpr u32 COPY_TILE = WIDE_ROW * gpu::COPY_DEPTH;

// A warp reads a tile of a row of `size` bytes once, and writes it to each of the `count` rows that `target` gives,
// except those at 0. With `is_wide`, the size and all addresses are multiples of 16.
template <typename Target>
INLINE void copy_tile(u64 source, u32 size, u32 tile, bool is_wide, u32 count, Target target, bool is_last_use = true) {
    if (!is_wide) {
#pragma unroll 1
        for (u32 at = tile * COPY_TILE + lane(); at < min(size, (tile + 1) * COPY_TILE); at += gpu::WARP_SIZE) {
            u8 byte = gpu::load<u8>(source + at);
#pragma unroll 1
            for (u32 t = 0; t < count; t++)
                if (u64 row = target(t)) gpu::store<u8>(row + at, byte);
        }
        return;
    }
    u32 at = tile * COPY_TILE + 16 * lane();
    Pair data[gpu::COPY_DEPTH] = {};
#pragma unroll
    for (u32 u = 0; u < gpu::COPY_DEPTH; u++) gpu::load_pair_if(at + WIDE_ROW * u < size, source + at + WIDE_ROW * u, gpu::cache_policy(is_last_use), data[u]);
#pragma unroll 1
    for (u32 t = 0; t < count; t++) {
        u64 row = target(t);
#pragma unroll
        for (u32 u = 0; u < gpu::COPY_DEPTH; u++)
            if (row != 0 && at + WIDE_ROW * u < size) gpu::store_pair(row + at + WIDE_ROW * u, data[u], gpu::cache_policy(false));
    }
}

// Checks the counts of an all-to-all, and lists its parts. A thread does each side. False if this thread has found a fault.
OUTLINE bool list_parts(const Piece& piece, CountsOperands& x) {
    fetch_operands(piece, x);
    bool failed = false;
    for_threads(2, [&](u32 side) {
        // The sum stops growing at a value that no buffer reaches, and that cannot overflow.
        u64 rows = 0, beyond = (1ull << 62) / x.row;
        u32 ranks = x.ranks;
#pragma unroll 1
        for (u32 rank = 0; rank < ranks && !failed; rank++) {
            u64 count = gpu::load<u64>(x.counts[side] + 8 * rank);
            if (i64(count) < 0) failed = reject(piece, NEGATIVE_COUNT, side * ranks + rank, count);
            set_part(x.table, 2 * ranks, side * ranks + rank, rows * x.row, count * x.row);
            rows = min(rows + count, beyond);
        }
        if (!failed && rows * x.row > x.lengths[side]) failed = reject(piece, side == INPUT ? INPUT_TOO_SHORT : OUTPUT_TOO_SHORT, rows * x.row, x.lengths[side]);
    });
    return !failed;
}

// Makes the piece read its parts from the table in device memory. The whole block calls this, with room for a word
// for each of `SEEKERS` threads.
constexpr u32 SEEKERS = 32;
OUTLINE void adopt_parts(Piece& piece, u64* longest) {
    const u64* head = piece.image + piece.work.more_buffers_at + sizeof(Operands::results) / 8;
    u64 table = gpu::load_image(head), parts = gpu::load_image(head + 1);
    for_threads(SEEKERS, [&](u32 seeker) {
        u64 most = 0;
#pragma unroll 1
        for (u32 part = seeker; part < parts; part += SEEKERS) most = max(most, gpu::load<u64>(table + 8 * (parts + part)));
        longest[seeker] = most;
    });
    gpu::barrier();
    if (gpu::thread_index() == 0) {
        Work& work = piece.work;
        work.spans_at = SPANS_IN_MEMORY, work.stride = table, work.total = table + 8 * parts, work.longest = 0;
#pragma unroll 1
        for (u32 seeker = 0; seeker < SEEKERS; seeker++) work.longest = max(work.longest, longest[seeker]);
    }
    gpu::barrier();
}

}  // namespace weftline
