// How a batch ends. If its work has stopped, the last work-group fills the outputs with all bits set, and holds the
// list for as long as the host asks.
#pragma once
#include "worker.hpp"

INLINE void poison(const Worker& w, u64 address, u64 size) {
#pragma unroll 1
    for (u64 offset = BLOCK * w.item; offset < size; offset += BLOCK * w.items)
        store(address + offset, size - offset < BLOCK ? size - offset : BLOCK, Block(~0u));
}

INLINE void poison_result(const Worker& w, Words job) {
    u64 output = job[offsetof(Job, output) / 8];
    u32 shift = FIELD(job, Job, element_shift), ranks = FIELD(job, Job, ranks);
    bool has_parts = FIELD(job, Job, flags) & PEER_COUNTS;
#pragma unroll 1
    for (u32 rank = 0; rank < (has_parts ? ranks : 1); rank++) {
        Words part = w.image + (FIELD(job, Job, spans_at) + 2 * (ranks + rank));
        poison(w, output + (has_parts ? part[0] << shift : 0), (has_parts ? part[1] : job[offsetof(Job, result) / 8]) << shift);
    }
}

INLINE void hold(const Worker& w) {
#pragma unroll 1
    for (u64 start = peek<u64>(w.clock), grace; (grace = peek<u64>(w.batch().status + status::HOLD)) != 0; refresh()) {
        // SPIR-V has no trap. A store to an address that is never mapped makes the driver report a lost device.
        if (peek<u64>(w.clock) - start > grace) return poke<u32>(BLOCK, 0);
    }
}

// Every item of every work-group calls this last.
INLINE void end_batch(Worker& w) {
    w.publish();
    if (w.item == 0) {
        u64 ended = w.batch().arena + prefix::ENDED;
        bool is_last = counter<u32>(ended).fetch_add(1) == w.batch().workers - 1;
        if (is_last) counter<u32>(ended).exchange(0);
        refresh();
        w.piece->ends_failure = is_last && peek<u32>(w.batch().arena + prefix::STOPPED);
    }
    w.meet();
    if (!w.piece->ends_failure) return;
#pragma unroll 1
    for (u32 job = 0; job < w.batch().jobs; job++) poison_result(w, w.job_at(job));
    release();
    if (w.item == 0) hold(w);
}
