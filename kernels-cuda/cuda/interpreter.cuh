// The kernel that runs any launch. Each block is a worker: it runs its pieces of the launch's jobs, one after another,
// and waits for no other block of its own rank.
#pragma once
#include "agenda.cuh"
#include "direct.cuh"
#include "move.cuh"
#include "steps.cuh"

struct Parameters {
    Direct direct;
    const u64* spilled;  // The image, if it does not fit below.
    u64 words;
    u64 image[INLINE_WORDS];
};

// A longer image is read where it lies.
constexpr u32 CACHED_WORDS = 2048;
__shared__ u64 cached_image[CACHED_WORDS];

// The running lane. In registers it would be spilled, and every wait empties the cache that holds spills.
// All threads write the same values.
struct Course {
    u32 steps_at, steps_end;
    u32 chunk, chunks, rounds;
};
__shared__ Course course;

// Every step starts with a barrier, which also spreads any thread's failure to the whole block.
// `failed` is that of this thread; the result is the block's.
INLINE bool run_lane(const Route& route, bool& failed, bool& greeted) {
    const Job& job = piece.job;
    Lane lane{piece.image[route.plan_at + (route.lanes == 1 ? 0 : piece.number % route.lanes)]};
    u64 first = u64(piece.number) * route.chunk, stride = u64(job.pieces) * route.chunk, longest = max(job.longest, 1ull);
    if (first >= longest) return true;
    u32 chunks = longest - first <= stride ? 1 : (longest - first + stride - 1) / stride;
    course.steps_at = route.plan_at + lane.steps_at();
    course.steps_end = route.plan_at + lane.steps_at() + lane.size();
    course.chunk = route.chunk;
    course.chunks = chunks;
    course.rounds = chunks + lane.greatest_lag();

    u32 set = 0;
#pragma unroll 1
    for (u32 round = 0; round < course.rounds; round++) {
#pragma unroll 1
        for (u32 at = course.steps_at; at < course.steps_end;) {
            const u64* items = piece.image + at + 1;
            Step step{items[-1]};
            at += 1 + step.size();
            u32 turn = round - step.lag();
            if (turn >= course.chunks || (step.last_only() && turn + 1 != course.chunks)) continue;
            Chunk chunk{turn, course.chunk, (piece.number + u64(turn) * job.pieces) * course.chunk, course.chunks > 1};

            u32 action = step.action();
            if (action == MOVE) {
                set ^= 1;
#if HAS_SWITCH
                if (has_switch(step)) cross_aliases();
#endif
                bool narrow = __syncthreads_or(resolve(step, items, chunk, set) || failed);
                if (narrow && __syncthreads_or(failed)) return false;
                failed = !run_transfers(step, items, set, !narrow && !step.has_packets());
#if HAS_SWITCH
                if (has_switch(step)) {
                    cross_aliases();
                    // The trial at set-up runs alone, and judges the switch by its results.
                    if (job.role != ALONE && !is_switch_whole()) failed = true;
                }
#endif
                continue;
            }
            if (action == POST && !greeted) {
                failed = failed || await_greeting() == FAILED;
                greeted = true;
            }
            if (__syncthreads_or(failed)) return false;
            if (action == SIGNAL) signal(step, items, chunk);
            else if (action == WAIT) failed = !wait(step, items, chunk);
            else if (action == POST) post(step, items, chunk);
            else if (action == SETTLE) failed = !settle(step, items, chunk);
            else failed = !count_call(step);
        }
    }
    return true;
}

// False, in every thread, if the communicator's work must stop.
INLINE bool run_piece(bool resumes) {
    const Job& job = piece.job;
    bool failed = !resumes && !greet(), greeted = false, direct = false;
    if (job.direct.lanes != 0) {
        Greeting greeting = failed ? FAILED : await_greeting();
        failed = greeting == FAILED;
        greeted = true;
        direct = __syncthreads_and(greeting == OFFERED);
    }
    bool is_open = !(job.flags & GATED) || enter_gate();
    if (is_open && !run_lane(direct ? job.direct : job.staged, failed, greeted)) return false;
    if (job.flags & GATED) leave_gate();
    if (!greeted && !failed && my_mailbox() < piece.peers) failed = await_greeting() == FAILED;
    return !__syncthreads_or(failed);
}

OUTLINE void give_up() {
    if (!piece.stopped && piece.job.direct.lanes != 0) withdraw();
    abandon(piece.batch, [] {
        const Job* jobs = reinterpret_cast<const Job*>(piece.image + piece.batch.jobs_at);
#pragma unroll 1
        for (u32 job = 0; job < piece.batch.jobs; job++) poison_result(jobs[job], piece.image);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_plans(const Parameters __grid_constant__ parameters) {
    u64 sequence = 0;
    Start start = parameters.direct.size != 0 ? run_direct(parameters.direct, sequence) : UNOPENED;
    if (start == ENDED) return;

    const u64* image = parameters.spilled != nullptr ? parameters.spilled : parameters.image;
    // The stream may have copied a spilled image to where it lies.
    if (parameters.spilled != nullptr) await_earlier_launches();
    if (parameters.words <= CACHED_WORDS) {
#pragma unroll 4
        for (u32 i = threadIdx.x; i < parameters.words; i += THREADS) cached_image[i] = image[i];
        image = cached_image;
        __syncthreads();
    }
    if (threadIdx.x < 32) start_agenda(image);
    await_earlier_launches();

    if (threadIdx.x < 32) next_piece([&](u32 channel) {
        if (start == UNOPENED) return open_piece(channel);
        describe_piece(channel, sequence);
        piece.stopped = false;
    });
#pragma unroll 1
    for (;; start = UNOPENED) {
        __syncthreads();
        if (piece.is_absent || piece.stopped || start == GIVEN_UP || !run_piece(start == GREETED)) break;
        if (threadIdx.x >= 32) continue;
        if (threadIdx.x == 0) close_piece();
        __syncwarp();
        next_piece([](u32 channel) { open_piece(channel); });
    }
    if (!piece.is_absent) give_up();
    else if (threadIdx.x == 0) count_out(piece.batch);
}
