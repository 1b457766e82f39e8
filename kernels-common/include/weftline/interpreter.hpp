// The kernel that runs any launch image. Each block is a worker: it runs its pieces of the launch's work one after another,
// and while all goes well it waits for no other block of its own rank.
#pragma once
#include "ending.hpp"
#include "move.hpp"
#include "schedule.hpp"
#include "steps.hpp"

namespace weftline {

// How far a block has come with a piece. A fast path may hand over a piece that it has begun.
enum class Progress : u32 { UNCLAIMED, CLAIMED, HEADERS_SENT, REFUSED, GIVEN_UP, ENDED };

// A block's shared memory. The entry point declares it, and need not initialise it.
struct Worker {
    Piece piece;
    Cursor cursor;
    Progress progress;
    bool follows;  // Whether this launch has already run a piece in the block.
    // The running lane. In registers it would be spilled, and every wait empties the cache that holds spills.
    // All threads write the same values.
    u32 steps_at, steps_end, chunk, chunks, rounds;
    // Two tables, so that one barrier for each step is enough: a move fills the table that the last did not read.
    MoveTable moves[2];
    u64 cached_image[gpu::CACHED_WORDS];
};

// Counts the starts and ends of pieces on the worker's queue and its share of the pool, which pieces of any channel may use.
INLINE u64 queue_counter(const Piece& piece) { return piece.batch.arena + prefix::QUEUE_COUNTERS + 8 * piece.worker; }
INLINE bool counts_on_queue(const Piece& piece) { return piece.batch.queues != 0 || piece.work.flags & POOLED; }

// One thread calls each of these two.
INLINE Progress claim_piece(Piece& piece) {
    bool is_alone = piece.work.role == ALONE;
    u64 counter = is_alone ? 0 : gpu::fetch_add<u64>(piece.own, 1);
    u64 on_queue = counts_on_queue(piece) ? gpu::fetch_add<u64>(queue_counter(piece), 1) : 0;
    counter = claim_channel(piece.channel(), counter | (on_queue & 1));
    piece.sequence = is_alone ? 0 : sequence_after(piece.batch, counter);
    return counter & 1 ? Progress::REFUSED : Progress::CLAIMED;
}

INLINE void release_piece(const Piece& piece) {
    if (counts_on_queue(piece)) gpu::count(queue_counter(piece), 1);
    if (piece.work.role != ALONE) release_channel(piece.channel());
}

// What the header for `peer` offers, if anything: this rank's buffers, or the worker's share of the pool.
INLINE const u64* offer_to(Piece& piece, u32 peer) {
    const Work& work = piece.work;
    if (work.direct.lanes != 0) return piece.image + work.peers_at + (HAS_MULTICAST && work.flags & SYMMETRIC ? 0 : 2 * peer);
    // The peer may read rows that this rank has lent. Nobody uses the offered addresses, but an offer promises a withdrawal on failure.
    if (work.flags & RECEIVES_ROWS) return work.buffers;
    if (!(work.flags & POOLED) || work.role == SENDER) return nullptr;
    u64* share = piece.peer_buffers[piece.batch.me];
    share[INPUT] = piece.image[work.peers_at] + piece.worker * piece.image[work.peers_at + 1];
    share[OUTPUT] = 0;
    return share;
}

// The whole block calls this. False if this thread gave up a wait.
INLINE bool send_headers(Piece& piece, bool follows) {
    Channel channel = piece.channel();
    if (piece.work.role == ALONE) return true;
    prepare_channel(channel);
#pragma unroll 1
    for (u32 slot = my_slot(); slot < channel.slots(); slot += gpu::thread_count()) {
        u32 peer = channel.writer_of(slot);
        if (peer == piece.batch.me) continue;
        if (piece.work.role == SENDER && !await_free_half(channel)) return false;
        // The header tells peers that all earlier pieces are over. Between launches the stream sees to that, but a header
        // that announces the last launch's stores to other devices does not count on it.
        if (follows || piece.work.flags & RECEIVES_ROWS) gpu::fence_release();
        send_header(channel, peer, channel.outbox(peer), offer_to(piece, peer));
    }
    return true;
}

enum class Answer : u32 { FAILED, STAGED, DIRECT };

// Waits for the headers of this thread's peers, and notes the buffers that they offer.
OUTLINE Answer await_headers(Piece& piece) {
    Channel channel = piece.channel();
    Answer answer = Answer::DIRECT;
#pragma unroll 1
    for (u32 slot = my_slot(); slot < channel.slots(); slot += gpu::thread_count()) {
        u32 peer = channel.writer_of(slot);
        if (peer == piece.batch.me || (piece.work.role == SENDER && !(piece.work.flags & POOLED))) continue;
        Header header;
        if (!await_header<true>(channel, slot, peer, header)) return Answer::FAILED;
        if (!allows_direct(channel, header)) answer = Answer::STAGED;
        piece.peer_buffers[peer][INPUT] = header.input();
        piece.peer_buffers[peer][OUTPUT] = header.output();
    }
    return answer;
}

INLINE bool has_chunks(const Piece& piece, const Route& route) { return u64(piece.number) * route.chunk < max(piece.work.longest, 1ull); }

// The steps on whole rows are optional, and `inference.hpp` has them. The whole block calls `prepare` at the start of a
// piece, and `run` after a step's barrier. That returns false if this thread has reported a failure.
struct NoRowSteps {
    static constexpr bool IS_PRESENT = false;
    static INLINE void prepare(Worker&) {}
    static INLINE bool run(Worker&, Step, const u64*, Chunk) { return true; }
};

// Every step starts with a barrier, which also spreads any thread's failure to the whole block.
// `failed` is that of this thread; the result is false if the whole block has stopped.
template <typename Rows>
INLINE bool run_lane(Worker& worker, const Route& route, bool skips_moves, bool& failed, bool& has_headers) {
    Piece& piece = worker.piece;
    const Work& work = piece.work;
    if (!has_chunks(piece, route)) return true;
    Lane lane{gpu::load_image(piece.image + (route.plan_at + (route.lanes == 1 ? 0 : piece.number % route.lanes)))};
    u64 rest = max(work.longest, 1ull) - u64(piece.number) * route.chunk, stride = u64(work.pieces) * route.chunk;
    u32 chunks = rest <= stride ? 1 : (rest + stride - 1) / stride;
    worker.steps_at = route.plan_at + lane.steps_at();
    worker.steps_end = route.plan_at + lane.steps_at() + lane.size();
    worker.chunk = route.chunk;
    worker.chunks = chunks;
    worker.rounds = chunks + lane.greatest_lag();

    u32 table = 0;
#pragma unroll 1
    for (u32 round = 0; round < worker.rounds; round++) {
#pragma unroll 1
        for (u32 at = worker.steps_at; at < worker.steps_end;) {
            const u64* items = piece.image + at + 1;
            Step step{gpu::load_image(items - 1)};
            at += 1 + step.size();
            u32 turn = round - step.lag();
            if (turn >= worker.chunks || (step.last_only() && turn + 1 != worker.chunks)) continue;
            Chunk chunk{turn, worker.chunk, (piece.number + u64(turn) * work.pieces) * worker.chunk, worker.chunks > 1};

            u32 action = step.action();
            if (action == MOVE) {
                if (!skips_moves && !move(piece, worker.moves[table ^= 1], step, items, chunk, failed)) return false;
                continue;
            }
            if ((action == POST || (Rows::IS_PRESENT && action >= RECEIVE_TOKENS)) && !has_headers) {
                failed = failed || await_headers(piece) == Answer::FAILED;
                has_headers = true;
            }
            bool releases = action == SIGNAL || action == POST || action == NOTIFY;
            if (releases) gpu::flush_stores();
            if (gpu::barrier_any(failed)) return false;
            if (action == SIGNAL) signal(piece, step, items, chunk);
            else if (action == WAIT) failed = !wait(piece, step, items, chunk);
            else if (action == POST) post(piece, step, items, chunk);
            else if (action == SETTLE) failed = !settle(piece, step, items, chunk);
            else if (Rows::IS_PRESENT && action >= MEASURE) failed = !Rows::run(worker, step, items, chunk);
            else failed = !notify_or_await(piece, step);
        }
    }
    return true;
}

// False, in every thread, if the session's work must stop.
template <typename Rows, typename Offload>
INLINE bool run_piece(Worker& worker, Offload offload) {
    Piece& piece = worker.piece;
    const Work& work = piece.work;
    bool failed = worker.progress == Progress::CLAIMED && !send_headers(piece, worker.follows);
    Rows::prepare(worker);
    bool has_headers = work.direct.lanes != 0 || work.flags & POOLED, is_direct = false, is_offloaded = false;
    if (has_headers) {
        Answer answer = failed ? Answer::FAILED : await_headers(piece);
        failed = answer == Answer::FAILED;
        is_direct = !gpu::barrier_any(answer != Answer::DIRECT || work.direct.lanes == 0);
        is_offloaded = work.direct.lanes != 0 && offload(piece, is_direct, failed);
    }
    bool is_open = !(work.flags & GATED) || enter_gate(piece.buffer(GATE));
    if (is_open && !run_lane<Rows>(worker, is_direct ? work.direct : work.staged, is_offloaded, failed, has_headers)) return false;
    if (work.flags & GATED) leave_gate(piece.buffer(GATE));
    if (!has_headers && !failed && my_slot() < piece.channel().slots()) failed = await_headers(piece) == Answer::FAILED;
    // The next header on this channel tells the peers that all of this piece is over.
    return !barrier_before_release(failed);
}

OUTLINE void give_up(const Worker& worker) {
    const Piece& piece = worker.piece;
    bool lends = piece.work.flags & RECEIVES_ROWS;
    if (gpu::PEER_WRITES && worker.progress != Progress::REFUSED && (lends || piece.work.direct.lanes != 0))
        withdraw(piece.channel(), lends || has_chunks(piece, piece.work.direct));
    abandon(piece.batch, [&] {
        const Work* all = reinterpret_cast<const Work*>(piece.image + piece.batch.work_at);
#pragma unroll 1
        for (u32 i = 0; i < piece.batch.work_count; i++) poison_result(all[i], piece.image);
    });
}

// A backend may have something else make the moves of a direct plan, such as a copy engine. The whole block calls
// `offload(piece, is_direct, failed)` once the headers are in. True, in every thread, says that the piece's moves are over.
struct NoOffload {
    INLINE bool operator()(const Piece&, bool, bool&) const { return false; }
};

// What a fast path has done with the block's first piece.
struct Handover {
    Progress progress = Progress::UNCLAIMED;
    u64 sequence = 0;
};

// Runs the share of `block` in the image of `words` words.
template <typename Rows = NoRowSteps, typename Offload = NoOffload>
INLINE void run_image(Worker& worker, const u64* image, u32 words, u32 block, Handover first = {}, Offload offload = {}) {
    Piece& piece = worker.piece;
    bool is_voter = gpu::thread_index() < gpu::VOTE_WIDTH;
    if (words <= gpu::CACHED_WORDS) {
#pragma unroll 4
        for (u32 i = gpu::thread_index(); i < words; i += gpu::thread_count()) worker.cached_image[i] = image[i];
        image = worker.cached_image;
        gpu::barrier();
    }
    if (is_voter) join_batch(piece, worker.cursor, image, block);
    gpu::await_earlier_launches();

    if (is_voter) find_next_piece(piece, worker.cursor, [&](bool is_found) {
        heed_halt(piece.batch);
        piece.sequence = first.sequence;
        worker.follows = false;
        worker.progress = !is_found ? Progress::ENDED : first.progress != Progress::UNCLAIMED ? first.progress : claim_piece(piece);
    });
#pragma unroll 1
    for (;;) {
        gpu::barrier();
        if (worker.progress > Progress::HEADERS_SENT || !run_piece<Rows>(worker, offload)) break;
        if (is_voter) {
            if (gpu::thread_index() == 0) release_piece(piece), worker.follows = true;
            gpu::warp_barrier();
            find_next_piece(piece, worker.cursor, [&](bool is_found) { worker.progress = is_found ? claim_piece(piece) : Progress::ENDED; });
        }
    }
    if (worker.progress != Progress::ENDED) give_up(worker);
    else if (gpu::thread_index() == 0) count_out(piece.batch);
}

}  // namespace weftline
