// The one-shot LL all-reduce with RMSNorm, for F16 and BF16. A block works on a tile of rows at a time, whose words stay in
// registers from the sum to the output. Most calls have one tile in each block.
//
// One multiprocessor takes microseconds to send a row to seven peers, so several blocks may share a piece of one row. They
// pass their partial sums through this rank's own LL memory. Their first, the leader, holds the channel for all.
#pragma once
#include "fast.hpp"
#include "row_tile.hpp"

namespace weftline {

// A block's shared memory.
struct NormWorker {
    TilePartials partials[2];
    u64 counter;
};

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

// A block's share of the call, for at most RANKS local ranks. A leaf is a word of 8 bytes, and a thread has DEPTH in a tile.
// A short call takes as long as its instructions do, so each combination has code of its own.
template <u32 TYPE, u32 RANKS, u32 DEPTH>
struct NormShare {
    using Tile = RowTile<DEPTH>;
    const NormLaunch& launch;
    u32 segment;  // Which of each row's segments the block has.
    u32 first_row, rows;

    // A tile is named by its first row in the chunk. Only the deepest form has several.
    INLINE u32 next_tile(u32 tile) const { return DEPTH < NORM_DEPTH ? rows : tile + (DEPTH * gpu::thread_count() >> launch.segment_shift); }
    INLINE u32 leaf(u32 u) const { return gpu::thread_index() + u * gpu::thread_count(); }
    INLINE u32 row(u32 tile, u32 u) const { return tile + (leaf(u) >> launch.segment_shift); }
    // In words, from the start of the row, of the chunk and of the buffer.
    INLINE u32 column(u32 u) const { return leaf(u) + ((segment - row(0, u)) << launch.segment_shift); }
    INLINE u32 in_chunk(u32 tile, u32 u) const { return row(tile, u) * (launch.norm.width / 4) + column(u); }
    INLINE u32 in_buffer(u32 tile, u32 u) const { return first_row * (launch.norm.width / 4) + in_chunk(tile, u); }
    INLINE bool has(u32 tile, u32 u) const { return row(tile, u) < rows && column(u) < launch.norm.width / 4; }

    template <typename Visit>
    static INLINE void for_leaves(Visit visit) {
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) visit(u);
    }

    // Words that are not there are zeroes.
    INLINE void load(u64 buffer, u32 tile, u64 (&words)[DEPTH]) const {
        for_leaves([&](u32 u) { words[u] = buffer != 0 && has(tile, u) ? gpu::load<u64>(buffer + 8 * in_buffer(tile, u)) : 0; });
    }

    INLINE void send(Channel channel, u32 tile, const u64 (&words)[DEPTH]) const {
        for_leaves([&](u32 u) {
            u32 offset = channel.ll_shift() + 16 * in_chunk(tile, u), wanted = has(tile, u) ? launch.sum.peers : 0;
#pragma unroll
            for (u32 r = 0; r < RANKS; r++) gpu::push_pair_if(wanted >> r & 1, launch.sum.targets[r] + offset, packets_of(words[u], channel.tag()));
        });
    }

    // Replaces `words` with the sums of all local ranks'. False if this thread gave up a wait.
    INLINE bool add_peers(Channel channel, u32 tile, u64 (&words)[DEPTH]) const {
        // A thread has registers for the packets of this many words.
        constexpr u32 BATCH = DEPTH * RANKS <= FAST_RANKS ? DEPTH : FAST_RANKS / RANKS;
        const OneShotLaunch& sum = launch.sum;
#pragma unroll
        for (u32 first = 0; first < DEPTH; first += BATCH) {
            // Rows are padded at their ends, so a thread that lacks the first word of a batch lacks all.
            if (!has(tile, first)) continue;
            u64 terms[RANKS][BATCH];
#pragma unroll
            for (u32 i = 0; i < RANKS * BATCH; i++) terms[i / BATCH][i % BATCH] = i / BATCH == sum.batch.me ? words[first + i % BATCH] : 0x8000800080008000;
            auto address = [&](u32 r, u32 u) { return sum.sources[r] + (channel.ll_shift() + 16 * in_chunk(tile, first + u)); };
            if (!gather_from(channel, address, sum.peers, [&](u32 u) { return has(tile, first + u); }, [](u32 peer) { return peer; }, terms)) return false;
#pragma unroll
            for (u32 u = 0; u < BATCH; u++) {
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

    // Replaces the block's sum of squares and peak, which thread 0 has, with those of the whole row in every thread.
    INLINE bool join_segments(Channel channel, float& squares, float& peak) const {
        u64 partials = launch.partials + channel.ll_shift(), own = bit_cast<u32>(squares) | u64(bit_cast<u32>(peak)) << 32, words[1][1] = {};
        if (gpu::thread_index() == 0) gpu::push_pair(partials + 16 * segment, packets_of(own, channel.tag()));
        gpu::flush_stores();
        u32 segments = 1 << launch.spread_shift;
        auto address = [&](u32, u32) { return partials + 16 * (lane() & (segments - 1)); };
        bool has_come = gather_from(channel, address, 1, [](u32) { return true; }, [](u32) { return NOBODY; }, words);
        squares = merge_lanes<false>(Float32::decode(words[0][0]), segments);
        if (is_rare(launch.norm.scaling == SCALE_PER_ROW)) peak = merge_lanes<true>(Float32::decode(words[0][0] >> 32), segments);
        return has_come;
    }

    // From a tile of the input to its results. False, in every thread, if one has `failed` before the tile's barrier.
    INLINE bool finish(TilePartials& partials, Channel channel, u32 tile, u64 (&words)[DEPTH], const u64 (&weights)[DEPTH], bool& failed) const {
        const NormOperands& norm = launch.norm;
        bool has_scales = is_rare(norm.scaling == SCALE_PER_ROW);
        float bias = bit_cast<float>(norm.bias), given = given_scale(norm), leaves[DEPTH], values[4], terms[4];
        u64 residuals[DEPTH];
        load(norm.residual, tile, residuals);
        failed = !add_peers(channel, tile, words);
        for_leaves([&](u32 u) {
            decode_word(TYPE, words[u], values), decode_word(TYPE, residuals[u], terms);
#pragma unroll
            for (u32 i = 0; i < 4; i++) values[i] += terms[i];
            if (norm.residual != 0) words[u] = encode_word(TYPE, values);
            if (norm.residual != 0 && has(tile, u)) gpu::store<u64>(norm.residual + 8 * in_buffer(tile, u), words[u]);
            decode_word(TYPE, words[u], values);
            leaves[u] = squares_of(values);
        });
        Tile::template post<false>(partials, leaves);
        if (has_scales) {
            for_leaves([&](u32 u) {
                decode_word(TYPE, words[u], values), decode_word(TYPE, weights[u], terms);
                leaves[u] = weighted_peak_of(values, terms, bias);
            });
            Tile::template post<true>(partials, leaves);
        }
        // A block that lacks data must give its leader no sum, since that would pass for a result.
        if (is_rare(gpu::barrier_any(failed))) return false;
        gpu::admit_next_launch();

        float squares = Tile::template total<false>(partials, launch.segment_shift);
        float peak = has_scales ? Tile::template total<true>(partials, launch.segment_shift) : 0;
        failed = launch.spread_shift != 0 && !join_segments(channel, squares, peak);
        Factors of_lane = Factors::of(norm, squares, peak, given);
        u64 output = launch.sum.work.buffers[OUTPUT];
        auto normalise = [&](u32 u) {
            decode_word(TYPE, words[u], values), decode_word(TYPE, weights[u], terms);
            Factors{Tile::for_leaf(of_lane.factor, u), 0}.apply(values, terms, bias);
        };
        if (!is_rare(norm.scaling != UNSCALED)) {
            for_leaves([&](u32 u) {
                normalise(u);
                if (has(tile, u)) gpu::store<u64>(output + 8 * in_buffer(tile, u), encode_word(TYPE, values));
            });
            return true;
        }
        for_leaves([&](u32 u) {
            normalise(u);
            float scale = Tile::for_leaf(of_lane.scale, u);
            if (has(tile, u)) gpu::store<u32>(output + 4 * in_buffer(tile, u), quantise(values, gpu::divide(1.0f, scale)));
            if (has_scales && has(tile, u) && column(u) == 0) gpu::store<u32>(norm.scales + 4 * (first_row + row(tile, u)), Float32::encode(scale));
        });
        return true;
    }

    // False, in every thread, if the block has given up.
    static INLINE bool run(const NormLaunch& launch, NormWorker& worker, u32 block) {
        const OneShotLaunch& sum = launch.sum;
        u32 piece = block >> launch.spread_shift, first_row = piece * launch.norm.chunk_rows, peer = my_slot();
        NormShare share{launch, block - (piece << launch.spread_shift), first_row, min(launch.rows - first_row, launch.norm.chunk_rows)};
        Channel channel = Channel::of(sum.batch, sum.work, nullptr, piece);
        bool leads = share.segment == 0, has_peer = leads && peer < sum.batch.local_ranks && peer != sum.batch.me, failed = false;
        u64 outbox = has_peer ? sum.outboxes[peer] : 0, input = sum.work.buffers[INPUT], words[DEPTH], weights[DEPTH];

        // A word from each cache line of the parameter that is needed later.
        u64 later = input ^ sum.targets[0] ^ sum.sources[0] ^ sum.sources[FAST_RANKS - 1] ^ launch.norm.weight ^ launch.norm.scaling;
        gpu::await_earlier_launches(channel.own ^ outbox ^ share.in_buffer(0, 0) ^ later);
        // The data and the counter are on their way together.
        share.load(input, 0, words);
        if (!(leads ? open_channel(channel, worker.counter) : follow_channel(channel, worker.counter))) return false;
        if (has_peer) send_header(channel, peer, channel.outbox_from(outbox));
        share.send(channel, 0, words);
#pragma unroll 1
        for (u32 tile = share.next_tile(0); tile < share.rows; tile = share.next_tile(tile)) share.load(input, tile, weights), share.send(channel, tile, weights);
        gpu::flush_stores();

        for_leaves([&](u32 u) { weights[u] = share.has(0, u) ? gpu::load<u64>(launch.norm.weight + 8 * share.column(u)) : 0; });
#pragma unroll 1
        for (u32 tile = 0, turn = 0;; turn ^= 1) {
            if (!share.finish(worker.partials[turn], channel, tile, words, weights, failed)) return false;
            if ((tile = share.next_tile(tile)) >= share.rows) break;
            share.load(input, tile, words);
        }
        if (leads) return close_channel(channel, failed || (has_peer && !await_header(channel, peer, peer)));
        if (is_rare(barrier_before_release(failed))) return false;
        if (gpu::thread_index() == 0) count_out(sum.batch);
        return true;
    }
};

template <u32 TYPE, u32 RANKS>
INLINE bool run_norm_share(const NormLaunch& launch, NormWorker& worker, u32 block) {
    u32 leaves = launch.norm.chunk_rows << launch.segment_shift;
    if (leaves <= gpu::thread_count()) return NormShare<TYPE, RANKS, 1>::run(launch, worker, block);
    if (leaves <= 2 * gpu::thread_count()) return NormShare<TYPE, RANKS, 2>::run(launch, worker, block);
    return NormShare<TYPE, RANKS, NORM_DEPTH>::run(launch, worker, block);
}

template <u32 TYPE>
INLINE bool run_norm_type(const NormLaunch& launch, NormWorker& worker, u32 block) {
    u32 ranks = launch.sum.batch.local_ranks;
    return ranks == 2 ? run_norm_share<TYPE, 2>(launch, worker, block)
         : ranks <= 4 ? run_norm_share<TYPE, 4>(launch, worker, block)
                      : run_norm_share<TYPE, FAST_RANKS>(launch, worker, block);
}

INLINE void run_one_shot_norm(const NormLaunch& launch, NormWorker& worker, u32 block) {
    bool is_done = launch.sum.work.data_type == BF16 ? run_norm_type<BF16>(launch, worker, block) : run_norm_type<F16>(launch, worker, block);
    if (!is_done) abandon(launch.sum.batch, [&] { poison_others(&launch.head.results[0][0]); });
}

}  // namespace weftline
