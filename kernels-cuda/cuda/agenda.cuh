// Finds a worker's pieces, in the order of hal-core's `Job::pieces_of`. The first warp does that alone, and
// keeps its place in shared memory, which leaves the registers to the transfers.
#pragma once
#include "handshake.cuh"

struct Cursor {
    u32 job;
    u32 lap;
    u32 ahead;  // The channel's distance from the worker's first.
};

// Where the search goes on.
__shared__ Cursor cursor;

// Copies a record into `piece`, where reading it takes no pointer.
template <typename Record>
INLINE void copy_record(Record& target, const Record& source) {
    static_assert(sizeof(Record) <= 32 * 8, "a word per thread");
    if (threadIdx.x < sizeof(Record) / 8)
        reinterpret_cast<u64*>(&target)[threadIdx.x] = reinterpret_cast<const u64*>(&source)[threadIdx.x];
    __syncwarp();
}

INLINE void start_agenda(const u64* image) {
    const Batch* batch = reinterpret_cast<const Batch*>(image);
    u32 worker = blockIdx.x;
    while (worker >= batch->workers) worker -= batch++->workers;
    if (threadIdx.x == 0) {
        piece.image = image;
        piece.worker = worker;
        piece.follows = piece.is_absent = false;
        cursor = {0, 0, 0};
    }
    copy_record(piece.batch, *batch);
}

// Moves `at` to the worker's next piece of `job`, if it has one.
INLINE bool seek(const Job& job, Cursor& at, u32& channel, u32& number) {
    u32 own = piece.worker - job.first_worker;
    if (own >= job.workers) return false;
#pragma unroll 1
    for (; at.lap < job.pieces; at.lap += job.channels, at.ahead = 0) {
#pragma unroll 1
        for (; (channel = own + at.ahead) < job.channels; at.ahead += job.workers) {
            number = at.lap + channel - job.first_channel + (channel < job.first_channel ? job.channels : 0);
            if (number < job.pieces) return true;
        }
    }
    return false;
}

// Fills in `piece` for the next one. Each thread looks at a job. One of them calls `open` with the channel.
template <typename Open>
INLINE void next_piece(Open open) {
    const Job* jobs = reinterpret_cast<const Job*>(piece.image + piece.batch.jobs_at);
    // CUDA 12.2 miscompiles a conditional expression that picks `cursor` or a temporary.
    Cursor at{cursor.job + threadIdx.x, threadIdx.x == 0 ? cursor.lap : 0, threadIdx.x == 0 ? cursor.ahead : 0};
#pragma unroll 1
    for (; at.job - threadIdx.x < piece.batch.jobs; at = {at.job + 32, 0, 0}) {
        u32 channel = 0, number = 0;
        u32 found = __ballot_sync(~0u, at.job < piece.batch.jobs && seek(jobs[at.job], at, channel, number));
        if (found == 0) continue;
        u32 finder = __ffs(found) - 1;
        copy_record(piece.job, jobs[at.job - threadIdx.x + finder]);
        if (threadIdx.x != finder) return;
        cursor = {at.job, at.lap, at.ahead + piece.job.workers};
        piece.number = number;
        return open(channel);
    }
    if (threadIdx.x == 0) piece.is_absent = true;
}
