// How a batch ends once one of its blocks has given up: peers let go of the buffers, the outputs are filled with all
// bits set, and the stream is held for as long as the host asks.
#pragma once
#include "watch.cuh"

// Far longer than a store takes to land, on any link.
constexpr u64 SETTLING = 2 * MILLISECOND;
// Far longer than a GPU that runs takes over a piece's transfers.
constexpr u64 LONGEST_PIECE = 30 * SECOND;

// One thread of every block calls this last, unless the block ends a failed batch. It has no fence, which would slow
// every short call. Whoever reads the count waits for SETTLING instead.
INLINE void count_out(const Batch& batch) {
    if (batch.workers > 1) count_around(batch.arena + PREFIX_ENDED, batch.workers - 1);
}

// Whether a peer may be using this rank's buffers for the piece. `is_lost` says that one of those has died.
INLINE bool are_buffers_in_use(bool& is_lost) {
    bool are_in_use = false;
#pragma unroll 1
    for (u32 member = 0; member < piece.batch.members; member++) {
        u64 mailbox = mailbox_from(member);
        Header header = Header::poll(mailbox);
        if (member == piece.batch.me || !header.is_of(piece.sequence)) continue;
        // One refusal makes every member take the staged plan.
        if (!header.offers()) return is_lost = false;
        if (header.is_withdrawn() || u32(acquire64(mailbox + FLAGS_OFFSET) >> 32) == piece.tag) continue;
        (is_gone(member) ? is_lost : are_in_use) = true;
    }
    return are_in_use;
}

// Takes back the buffers that the piece has offered. The whole block calls it, after its last transfer.
//
// A peer that has not seen the header yet now never will. One that has, raises its flag or withdraws in turn when its
// transfers are over, and it does so even if its process is stopped.
OUTLINE void withdraw() {
    __syncthreads();
    if (threadIdx.x != 0) return;
    const Job& job = piece.job;
    fence_system();  // Whoever sees the withdrawal sees the end of the block's transfers.
#pragma unroll 1
    for (u32 member = 0; member < piece.batch.members; member++)
        if (member != piece.batch.me) Header::withdraw(mailbox_at(member), piece.sequence);
    fence_fully();
    // A piece with no chunk touches no buffer, and raises no flag.
    if (u64(piece.number) * job.direct.chunk >= max(job.longest, 1ull)) return;

    // A killed process's kernel may run on for a moment. It gets half a second, and the time for its bytes at 8 GB/s.
    u64 afterlife = SECOND / 2 + (job.longest << job.element_shift) * piece.batch.members / 8;
    for (u64 start = now_ns();; doze()) {
        // The time comes first, so that the look at the headers is the later of the two.
        u64 waited = now_ns() - start;
        bool is_lost = false, are_in_use = are_buffers_in_use(is_lost);
        if (!are_in_use && waited > (is_lost ? afterlife : SETTLING)) return;
        // The peer's GPU is halted, and could write at any time. The program must not go on.
        if (waited > LONGEST_PIECE + afterlife) raise_device_error();
    }
}

// True, in every thread, in the first of the batch's blocks to give up, once all the others have ended.
OUTLINE bool outlast_other_blocks(const Batch& batch) {
    bool is_first = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        u64 ended = batch.arena + PREFIX_ENDED, claimed = batch.arena + PREFIX_CLAIMED;
        fence_system();  // The block's stores, and its withdrawal, land before the outputs are filled.
        is_first = batch.workers == 1 || atomicCAS(reinterpret_cast<u32*>(claimed), 0, 1) == 0;
        if (!is_first) count_out(batch);
        if (is_first && batch.workers > 1) {
            // The blocks that are not resident yet get the multiprocessors of those that end.
            for (u64 start = now_ns(); acquire32(ended) != batch.workers - 1 && now_ns() - start < 2 * LONGEST_PIECE;) doze();
            for (u64 start = now_ns(); now_ns() - start < SETTLING;) doze();
            push32(ended, 0);
            push32(claimed, 0);
        }
    }
    return __syncthreads_or(is_first);
}

// The whole block sets every bit of `size` bytes.
OUTLINE void poison(u64 address, u64 size) {
    u64 end = address + size, first = min((address + 15) & ~15ull, end), last = max(end & ~15ull, first);
    if (address + threadIdx.x < first) store_data<u8>(address + threadIdx.x, 0xff);
    if (last + threadIdx.x < end) store_data<u8>(last + threadIdx.x, 0xff);
#pragma unroll 4
    for (u64 at = first + 16 * threadIdx.x; at < last; at += 16 * THREADS) push_pair(at, {~0ull, ~0ull});
}

// `image` is read only for a job with a count per peer.
INLINE void poison_result(const Job& job, const u64* image) {
    if (!(job.flags & PEER_COUNTS)) return poison(job.output, job.result << job.element_shift);
    const Span* parts = reinterpret_cast<const Span*>(image + job.spans_at) + job.ranks;
#pragma unroll 1
    for (u32 rank = 0; rank < job.ranks; rank++)
        poison(job.output + (parts[rank].offset << job.element_shift), parts[rank].count << job.element_shift);
}

// Keeps the stream from going on until the host lets it.
OUTLINE void hold(const Batch& batch) {
    if (threadIdx.x != 0) return;
    for (u64 start = now_ns(), grace; (grace = acquire64(batch.status + offsetof(Status, hold))) != 0; doze())
        if (now_ns() - start > grace) raise_device_error();
}

// The whole block calls this in place of `count_out`. `poison_all` fills the results of all the batch's jobs.
template <typename Poison>
INLINE void abandon(const Batch& batch, Poison poison_all) {
    if (!outlast_other_blocks(batch)) return;
    poison_all();
    hold(batch);
}
