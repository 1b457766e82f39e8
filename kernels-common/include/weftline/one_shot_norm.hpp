// The one-shot LL all-reduce with RMSNorm, for F16 and BF16. Each thread keeps its words in registers from the input to
// the output.
//
// One multiprocessor takes microseconds to send a row to seven peers, so several blocks may share a piece of one row. They
// pass their partial sums through this rank's own LL memory. Their first, the leader, holds the channel for all.
#pragma once
#include "fast.hpp"
#include "row_sums.hpp"

namespace weftline {

// A block's shared memory.
struct NormWorker {
    RowSums sums;
    Factors factors[TILE_ROWS];
    u64 counter;
};

// A block's share of the call. Word `u` of a thread is the leaf `thread_index() + u * thread_count()` of that share.
struct NormShare {
    const NormLaunch& launch;
    u32 segment;  // Which of each row's segments the block has.
    u32 first_row, rows;
    u32 depth;  // The most words that a thread has.

    INLINE u32 leaf(u32 u) const { return gpu::thread_index() + u * gpu::thread_count(); }
    INLINE u32 row(u32 u) const { return leaf(u) >> launch.segment_shift; }
    // In words, from the start of the row and from that of the chunk.
    INLINE u32 column(u32 u) const { return leaf(u) + ((segment - row(u)) << launch.segment_shift); }
    INLINE u32 in_chunk(u32 u) const { return row(u) * (launch.norm.width / 4) + column(u); }
    INLINE u32 in_buffer(u32 u) const { return first_row * (launch.norm.width / 4) + in_chunk(u); }
    INLINE bool has(u32 u) const { return row(u) < rows && column(u) < launch.norm.width / 4; }

    template <typename Visit>
    INLINE void for_words(Visit visit) const {
#pragma unroll
        for (u32 u = 0; u < NORM_DEPTH; u++) {
            if (u != 0 && u >= depth) break;
            visit(u);
        }
    }
};

// Replaces `words` with the sums of all local ranks', of which there are at most RANKS.
template <u32 TYPE, u32 RANKS>
INLINE bool swap_rows(const NormShare& share, Channel channel, u64 (&words)[NORM_DEPTH]) {
    // A thread has registers for about this many packets.
    constexpr u32 BATCH = RANKS > 4 ? 1 : RANKS > 2 ? 2 : 4;
    const OneShotLaunch& sum = share.launch.sum;
    u32 peers = sum.peers;
    share.for_words([&](u32 u) {
        u32 offset = channel.ll_shift() + 16 * share.in_chunk(u), wanted = share.has(u) ? peers : 0;
#pragma unroll
        for (u32 r = 0; r < RANKS; r++) gpu::push_pair_if(wanted >> r & 1, sum.targets[r] + offset, packets_of(words[u], channel.tag()));
    });
    gpu::flush_stores();
#pragma unroll
    for (u32 first = 0; first < NORM_DEPTH; first += BATCH) {
        if (first != 0 && first >= share.depth) break;
        // Rows are padded at their ends, so a thread that lacks the first word of a batch lacks all.
        if (!share.has(first)) continue;
        u64 terms[RANKS][BATCH];
#pragma unroll
        for (u32 i = 0; i < RANKS * BATCH; i++) terms[i / BATCH][i % BATCH] = i / BATCH == sum.batch.me ? words[first + i % BATCH] : 0x8000800080008000;
        auto address = [&](u32 r, u32 u) { return sum.sources[r] + (channel.ll_shift() + 16 * share.in_chunk(first + u)); };
        if (!gather_from(channel, address, peers, [&](u32 u) { return share.has(first + u); }, [](u32 peer) { return peer; }, terms)) return false;
#pragma unroll
        for (u32 u = 0; u < BATCH; u++) {
            if (u != 0 && !share.has(first + u)) continue;
            float total[4], term[4];
            decode_word(TYPE, terms[0][u], total);
#pragma unroll
            for (u32 r = 1; r < RANKS; r++) {
                decode_word(TYPE, terms[r][u], term);
#pragma unroll
                for (u32 i = 0; i < 4; i++) total[i] += term[i];
            }
            words[first + u] = encode_word(TYPE, total);
        }
    }
    return true;
}

// One thread replaces its block's sum of squares and peak with those of the whole row.
INLINE bool join_segments(const NormShare& share, Channel channel, float& squares, float& peak) {
    u64 partials = share.launch.partials + channel.ll_shift(), words[MOST_SPREAD][1] = {};
    u64 own = bit_cast<u32>(squares) | u64(bit_cast<u32>(peak)) << 32;
    gpu::push_pair(partials + 16 * share.segment, packets_of(own, channel.tag()));
    gpu::flush_stores();
    u32 polled = (1 << (1 << share.launch.spread_shift)) - 1;
    if (!gather_from(channel, [&](u32 s, u32) { return partials + 16 * s; }, polled, [](u32) { return true; }, [](u32) { return NOBODY; }, words)) return false;
    float sums[MOST_SPREAD], peaks[MOST_SPREAD];
#pragma unroll
    for (u32 s = 0; s < MOST_SPREAD; s++) sums[s] = Float32::decode(words[s][0]), peaks[s] = Float32::decode(words[s][0] >> 32);
    squares = sum_or_peak(sums, false), peak = sum_or_peak(peaks, true);
    return true;
}

// From the input's words to the results. False, in every thread, if one has given up a wait.
template <u32 TYPE>
INLINE bool sum_and_normalize(const NormShare& share, NormWorker& worker, Channel channel, u64 (&words)[NORM_DEPTH]) {
    const NormLaunch& launch = share.launch;
    const NormOperands& norm = launch.norm;
    u32 ranks = launch.sum.batch.local_ranks, passes = norm.scaling == SCALE_PER_ROW ? 2 : 1;
    float bias = bit_cast<float>(norm.bias), given = given_scale(norm);
    u64 residuals[NORM_DEPTH] = {}, weights[NORM_DEPTH] = {};
    share.for_words([&](u32 u) {
        if (share.has(u) && norm.residual != 0) residuals[u] = gpu::load<u64>(norm.residual + 8 * share.in_buffer(u));
        if (share.has(u)) weights[u] = gpu::load<u64>(norm.weight + 8 * share.column(u));
    });
    bool failed = !(ranks == 2   ? swap_rows<TYPE, 2>(share, channel, words)
                    : ranks <= 4 ? swap_rows<TYPE, 4>(share, channel, words)
                                 : swap_rows<TYPE, FAST_RANKS>(share, channel, words));
    share.for_words([&](u32 u) {
        float values[4], terms[4];
        decode_word(TYPE, words[u], values), decode_word(TYPE, residuals[u], terms);
#pragma unroll
        for (u32 i = 0; i < 4; i++) values[i] += terms[i];
        if (norm.residual != 0) words[u] = encode_word(TYPE, values);
        decode_word(TYPE, words[u], values);
        if (share.row(u) < share.rows) worker.sums[share.leaf(u)] = squares_of(values);
    });
    // A block that lacks data must give its leader no sum, since that would pass for a result.
    if (is_rare(gpu::barrier_any(failed))) return false;
    gpu::admit_next_launch();

#pragma unroll 1
    for (u32 pass = 0; pass < passes; pass++) {
        if (is_rare(pass == 1)) {
            gpu::barrier();
            share.for_words([&](u32 u) {
                float values[4], gains[4];
                decode_word(TYPE, words[u], values), decode_word(TYPE, weights[u], gains);
                if (share.row(u) < share.rows) worker.sums[share.leaf(u)] = weighted_peak_of(values, gains, bias);
            });
        }
        worker.sums.fold(share.rows, launch.segment_shift, pass == 1, [&](u32 row, float result) {
            // Between the passes, a row's factor holds its sum of squares.
            Factors& factors = worker.factors[row];
            float squares = pass == 0 ? result : factors.factor;
            factors.factor = squares;
            if (pass + 1 != passes) return;
            failed = launch.spread_shift != 0 && !join_segments(share, channel, squares, result);
            factors = Factors::of(norm, squares, result, given);
        });
    }
    if (is_rare(gpu::barrier_any(failed))) return false;

    share.for_words([&](u32 u) {
        if (!share.has(u)) return;
        Factors factors = worker.factors[share.row(u)];
        u32 at = share.in_buffer(u);
        u64 output = launch.sum.work.buffers[OUTPUT];
        float values[4], gains[4];
        decode_word(TYPE, words[u], values), decode_word(TYPE, weights[u], gains);
        factors.apply(values, gains, bias);
        if (norm.residual != 0) gpu::store<u64>(norm.residual + 8 * at, words[u]);
        if (!is_rare(norm.scaling != UNSCALED)) return gpu::store<u64>(output + 8 * at, encode_word(TYPE, values));
        gpu::store<u32>(output + 4 * at, quantise(values, gpu::divide(1.0f, factors.scale)));
        if (passes == 2 && share.column(u) == 0) gpu::store<u32>(norm.scales + 4 * (share.first_row + share.row(u)), Float32::encode(factors.scale));
    });
    return true;
}

// Like `open_channel`, for a block whose leader claims the channel. That leader releases it only after this block's
// partial sum has come, so the counter shows this piece's sequence number whether or not it has been claimed.
INLINE bool follow_channel(Channel& channel, u64& counter) {
    bool is_stopped = false;
    if (my_slot() == 0) {
        heed_halt(channel.batch);
        u64 seen = gpu::poll<u64>(channel.own);
        is_stopped = gpu::poll<u32>(channel.batch.arena + prefix::STOPPED) != 0;
        counter = seen;
    }
    is_stopped = gpu::barrier_any(is_stopped);
    channel.sequence = sequence_after(channel.batch, counter);
    return !is_stopped;
}

// False, in every thread, if the block has given up.
INLINE bool one_shot_norm_piece(const NormLaunch& launch, NormWorker& worker, u32 block) {
    const OneShotLaunch& sum = launch.sum;
    u32 piece = block >> launch.spread_shift, first_row = piece * launch.chunk_rows, peer = my_slot();
    u32 rows = min(launch.rows - first_row, launch.chunk_rows);
    NormShare share{launch, block - (piece << launch.spread_shift), first_row, rows, divide_up(rows << launch.segment_shift, gpu::thread_count())};
    Channel channel = Channel::of(sum.batch, sum.work, nullptr, piece);
    bool leads = share.segment == 0, has_peer = leads && peer < sum.batch.local_ranks && peer != sum.batch.me;
    u64 outbox = has_peer ? sum.outboxes[peer] : 0, words[NORM_DEPTH] = {};

    // A word from each cache line of the parameter that is needed later.
    u64 later = sum.work.buffers[INPUT] ^ sum.work.data_type ^ sum.targets[0] ^ sum.sources[0] ^ sum.sources[FAST_RANKS - 1] ^ launch.norm.weight;
    gpu::await_earlier_launches(channel.own ^ outbox ^ share.in_buffer(0) ^ later);
    // The data and the counter are on their way together.
    share.for_words([&](u32 u) { if (share.has(u)) words[u] = gpu::load<u64>(sum.work.buffers[INPUT] + 8 * share.in_buffer(u)); });
    if (!(leads ? open_channel(channel, worker.counter) : follow_channel(channel, worker.counter))) return false;
    if (has_peer) send_header(channel, peer, channel.outbox_from(outbox));
    if (!(sum.work.data_type == BF16 ? sum_and_normalize<BF16>(share, worker, channel, words) : sum_and_normalize<F16>(share, worker, channel, words)))
        return false;
    if (leads) return close_channel(channel, has_peer && !await_header(channel, peer, peer));
    barrier_before_release();
    if (gpu::thread_index() == 0) count_out(sum.batch);
    return true;
}

INLINE void run_one_shot_norm(const NormLaunch& launch, NormWorker& worker, u32 block) {
    if (!one_shot_norm_piece(launch, worker, block)) abandon(launch.sum.batch, [&] { poison_others(&launch.head.results[0][0]); });
}

}  // namespace weftline
