// The kernel that runs any launch. Each work-group is a worker: it runs its pieces of the launch's jobs one after
// another, and waits for no other work-group of its own rank. An item never waits for another except at a barrier.
#include "ending.hpp"
#include "ferry.hpp"
#include "handshake.hpp"
#include "move.hpp"
#include "steps.hpp"

namespace oneapi = sycl::ext::oneapi;

// Runs one step on one chunk. False, in every item, if the worker has failed. So it is below.
INLINE bool run_step(Worker& w, Step step, Words words, Chunk chunk) {
    u32 action = step.action();
    if (action == MOVE) resolve(w, step, words, chunk);
    if (action == SIGNAL || action == POST || action == NOTIFY) release();
    if (!w.meet()) return false;
    switch (action) {
        case MOVE: run_transfers(w, step, words, chunk); break;
        case SIGNAL: case WAIT: run_flags(w, step, words, chunk); break;
        case POST: post(w, step, words, chunk); break;
        case SETTLE: settle(w, step, words, chunk); break;
        default: run_counter(w, step);
    }
    return true;
}

INLINE bool run_lane(Worker& w, const LOCAL Route& route, u32 number) {
    Words plan = w.image + route.plan_at;
    Lane lane{plan[number % route.lanes]};
    Words steps = plan + lane.steps_at();

    // As in hal-core's `Cut`, a call of no elements has one chunk.
    u64 start = u64(number) * route.chunk, stride = u64(w.job().pieces) * route.chunk;
    u64 last = w.job().longest - (w.job().longest != 0);
    if (start > last) return true;
    u32 chunks = last - start < stride ? 1 : (last - start) / stride + 1;
#pragma unroll 1
    for (u32 round = 0; round < chunks + lane.greatest_lag(); round++) {
#pragma unroll 1
        for (u32 next = 0; next < lane.size();) {
            Step step{steps[next]};
            Words words = steps + (next + 1);
            next += 1 + step.size();
            u32 index = round - step.lag();
            bool is_due = step.last_only() ? index == chunks - 1 : index < chunks;
            if (step.action() == MOVE && w.job().flags & IS_FERRIED && !w.piece->is_declined) continue;
            if (is_due && !run_step(w, step, words, Chunk{start + index * stride, index, route.chunk})) return false;
        }
    }
    return true;
}

INLINE bool run_piece(Worker& w, Words job, u32 number, u32 channel) {
    if (w.item == 0) open_piece(w, job, channel);
    if (!w.meet()) return false;
    if (must_scrub(w)) {
        scrub(w);
        w.publish();
    }
    greet(w);
    // Peers' buffers and the network may be touched only once all members have started. Otherwise the headers
    // travel while the data does.
    bool offers = w.job().direct.lanes != 0, hears_first = offers || w.batch().wire != 0;
    bool is_ferried = w.job().flags & IS_FERRIED;
    if (hears_first) {
        hear_peers(w);
        if (!w.meet()) return false;
    }
    if (is_ferried && number == 0) {
        if (w.item == 0) ferry(w);
        if (!w.meet()) return false;
    }
    if (!w.piece->is_shut_out && !run_lane(w, offers && !w.piece->is_declined ? w.job().direct : w.job().staged, number)) return false;
    if (!hears_first) hear_peers(w);
    // The next header on this channel tells the peers that all of this piece is over.
    if (!w.publish()) return false;
    if (w.item == 0) close_piece(w);
    return true;
}

// The first item finds the work-group's batch.
INLINE void join_batch(Worker& w, u32 worker) {
    Words batch = w.image;
    for (; worker >= FIELD(batch, Batch, workers); batch = batch + sizeof(Batch) / 8) worker -= FIELD(batch, Batch, workers);
    batch.copy_to<Batch>(w.piece->batch);
    w.piece->worker = worker;
    if (peek<u32>(w.batch().status + status::HALT)) stop(w);
}

// Runs this worker's pieces of a job, in the order of hal-core's `Job::pieces_of`.
INLINE bool run_job(Worker& w, Words job) {
    u32 own = w.piece->worker - FIELD(job, Job, first_worker), workers = FIELD(job, Job, workers);
    if (own >= workers) return true;
    u32 pieces = FIELD(job, Job, pieces), channels = FIELD(job, Job, channels), first = FIELD(job, Job, first_channel);
#pragma unroll 1
    for (u32 lap = 0; lap < pieces; lap += channels) {
#pragma unroll 1
        for (u32 channel = own; channel < channels; channel += workers) {
            u32 number = lap + (channel >= first ? channel : channel + channels) - first;
            if (number < pieces && !run_piece(w, job, number, channel)) return false;
        }
    }
    return true;
}

// The compiler warns that the attribute below overrides properties, but the property for it is lost on the way to SPIR-V.
#pragma clang diagnostic ignored "-Wignored-attributes"

// The number of items in a work-group must be a power of two.
extern "C" SYCL_EXTERNAL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::nd_range_kernel<1>))
[[sycl::reqd_sub_group_size(LANES)]] void run_plans(const u64* image, u32 words, const u64* clock) {
    auto self = oneapi::this_work_item::get_nd_item<1>();
    LOCAL Common* common = oneapi::group_local_memory_for_overwrite<Common>(self.get_group()).get_decorated();
    Words whole{common->image, &at<u64>(reinterpret_cast<u64>(image)), 0};
    Worker w{{&common->piece, whole}, common, reinterpret_cast<u64>(clock), u32(self.get_local_id(0)), u32(self.get_local_range(0)), 0};
    if (w.item == 0) common->exchanges[0].has_failed = common->exchanges[1].has_failed = 0;
    acquire();  // The host reuses the image's memory, so none of it may come from a cache.
#pragma unroll 1
    for (u32 i = w.item; i < words && i < CACHED_WORDS; i += w.items) common->image[i] = image[i];
    w.meet();
    if (w.item == 0) join_batch(w, u32(self.get_global_id(0)) / w.items);
    bool goes_on = w.meet();
#pragma unroll 1
    for (u32 job = 0; goes_on && job < w.batch().jobs; job++) goes_on = run_job(w, w.job_at(job));
    end_batch(w);
}
