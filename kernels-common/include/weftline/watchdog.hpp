// What bounds every wait: the host's status, the peers' headers and the deadline. See hal-core's `exec::status`.
#pragma once
#include "channel.hpp"

namespace weftline {

// Stops the session's work for good. Only the first thread to fail writes the details.
OUTLINE void report(Channel channel, Cause cause, u32 peer, u64 kinds = 0, u64 count = 0, u64 digest = 0) {
    u64 stopped = channel.batch.arena + prefix::STOPPED, words = channel.batch.status;
    if (gpu::poll<u32>(stopped) != 0 || gpu::fetch_add<u32>(stopped, 1) != 0) return;
    gpu::push<u64>(words + status::PEER, peer == NOBODY ? ~0ull : peer);
    gpu::push<u64>(words + status::SEQUENCE, channel.sequence);
    gpu::push<u64>(words + status::OURS, channel.work.signature[0]);
    gpu::push<u64>(words + status::OURS + 8, channel.count_with(peer == NOBODY ? 0 : peer, true));
    gpu::push<u64>(words + status::OURS + 16, channel.work.signature[2]);
    gpu::push<u64>(words + status::THEIRS, kinds);
    gpu::push<u64>(words + status::THEIRS + 8, count);
    gpu::push<u64>(words + status::THEIRS + 16, digest);
    gpu::fence_release();  // The host reads the details once it sees the cause.
    gpu::push<u32>(words + status::CAUSE, cause);
    gpu::flush_stores();
}

// Whether the host knows that a local rank will write nothing more. If so, later polls see all that it did write.
INLINE bool is_gone(const Batch& batch, u32 local_rank) {
    return gpu::acquire_if<u32>(batch.status + status::GONE + 4 * local_rank, [](u32 gone) { return gone != 0; });
}

// Whether the session's work has stopped, on this device or on the host's word.
INLINE bool has_stopped(const Batch& batch) {
    if (gpu::poll<u32>(batch.arena + prefix::STOPPED) != 0) return true;
    if (gpu::poll<u32>(batch.status + status::HALT) == 0) return false;
    gpu::push<u32>(batch.arena + prefix::STOPPED, 1);
    return true;
}

// The time that has surely passed since the clock read `start`.
INLINE u64 time_since(const Batch& batch, u64 start) { return max(gpu::now_ns(batch.arena) - start, gpu::CLOCK_STEP) - gpu::CLOCK_STEP; }

INLINE void doze() { gpu::between_polls(), gpu::doze(); }

// Stops because `peer`, or NOBODY if it is not known, has taken back memory that the piece needs. That rank knows why,
// so its own report gets a second to reach the host first.
OUTLINE void report_withdrawal(Channel channel, u32 peer) {
    const Batch& batch = channel.batch;
    u32 lost = NOBODY;
    for (u64 start = gpu::now_ns(batch.arena); lost == NOBODY && time_since(batch, start) < SECOND; doze()) {
        if (has_stopped(batch)) return;
#pragma unroll 1
        for (u32 other = batch.local_ranks; other-- != 0;)
            if ((peer == NOBODY || peer == other) && is_gone(batch, other)) lost = other;
    }
    report(channel, lost != NOBODY ? PEER_GONE : WITHDRAWN, lost != NOBODY ? lost : peer);
}

// Whether a header that has arrived shows this rank's call. If not, that is reported.
INLINE bool agrees(Channel channel, const Header& header, u32 peer) {
    if (!is_rare(!header.shows(channel.work.signature[0], channel.count_with(peer, true), channel.work.signature[2]))) return true;
    if (gpu::PEER_WRITES && header.is_withdrawn()) report_withdrawal(channel, peer);
    else report(channel, MISMATCH, peer, header.words[0].low, header.words[0].high, header.words[1].low);
    return false;
}

// Adds a wait to the counter at `address`. See hal-core's `WaitCounter`, in whose units the times are.
INLINE void count_wait(u64 address, u32 start, u32 now) {
    u64 word = gpu::poll<u64>(address);
    u32 uncounted = now - u32(word), step = min(uncounted, now - start);
    if (step >= WAIT_STEP && uncounted < 0 - WAIT_SKEW) gpu::push<u64>(address, ((word >> 32) + step) << 32 | now);
}

// A wait's state is one word, to spare registers in the loops that poll: 0 at first, and then the time of its start,
// with the local rank that was last seen gone in the bits of STALL_PEER.
constexpr u64 GIVE_UP = ~0ull;

// One slow look at why `awaited` has not delivered. Returns the wait's next state, or GIVE_UP.
INLINE u64 inspect(Channel channel, u64 state, u32 awaited) {
    const Batch& batch = channel.batch;
    const Work& work = channel.work;
    if (has_stopped(batch)) return GIVE_UP;

    // A peer that has not even started is the cause, whoever this wait is for.
    u32 absent = NOBODY, lost = awaited != NOBODY && is_gone(batch, awaited) ? awaited : NOBODY;
#pragma unroll 1
    for (u32 slot = 0; slot < channel.slots(); slot++) {
        u32 peer = channel.writer_of(slot);
        if (peer == batch.me) continue;
        Header header = Header::poll(channel.inbox(slot));
        if (header.is_of(channel.sequence)) {
            if (!agrees(channel, header, peer)) return GIVE_UP;
        } else {
            absent = min(absent, peer);
            if (is_gone(batch, peer)) lost = peer;
        }
    }
    u64 now = gpu::now_ns(batch.arena), start = (state == 0 ? now : state) & ~u64(STALL_PEER), waited = now - start - gpu::CLOCK_STEP;
    u32 blamed = absent != NOBODY ? absent : awaited;
    bool is_patient = work.flags & PATIENT;
    if (!is_patient && u32(now >> WAIT_SHIFT) - u32(start >> WAIT_SHIFT) >= WAIT_STEP) {
        count_wait(batch.status + status::WAITING, start >> WAIT_SHIFT, now >> WAIT_SHIFT);
        if (blamed != NOBODY) count_wait(batch.status + status::WAITED_FOR + 8 * blamed, start >> WAIT_SHIFT, now >> WAIT_SHIFT);
    }
    if (i64(waited) > i64(STALL_AFTER_NS)) {
        gpu::push<u64>(batch.status + status::STALL, work.signature[0] | u64(is_patient) << 56);
        gpu::push<u64>(batch.status + status::STALL + 8, work.signature[1]);
        gpu::push<u64>(batch.status + status::STALL + 16, (waited & ~u64(STALL_PEER)) | blamed);
        gpu::flush_stores();
    }
    // A peer's last writes came before it was marked, so it is lost only if they are still missing at the next look.
    bool is_lost = lost != NOBODY && state != 0 && (state & STALL_PEER) == lost;
    // The network proxy knows whom a message is waiting for, so it gets a second to say so first.
    u64 limit = work.timeout_ns != 0 ? work.timeout_ns : batch.timeout_ns + (blamed == NOBODY ? SECOND : 0);
    // The host's count leaves out the time for which its process was suspended. It is 0 if the host keeps none.
    bool is_late = !is_patient && i64(waited) > i64(limit) && gpu::poll<u64>(batch.status + status::WATCHED) - 1 >= limit;
    if (!is_lost && !is_late) return start | lost;
    report(channel, is_lost ? PEER_GONE : TIMEOUT, is_lost ? lost : blamed, work.timeout_ns);
    return GIVE_UP;
}

OUTLINE u64 call_inspect(Channel channel, u64 state, u32 awaited) { return inspect(channel, state, awaited); }

// The watchdog of one wait.
struct Watchdog {
    u32 polls = 0;
    u64 state = 0;

    // Goes between two polls, and says whether it is time to ask `gives_up`.
    INLINE bool is_due() {
        gpu::between_polls();
        return is_rare(++polls % gpu::POLLS_PER_INSPECTION == 0);
    }
    template <typename Handle>
    INLINE bool gives_up(const Handle& handle, u32 awaited) { return (state = call_inspect(handle, state, awaited)) == GIVE_UP; }
};

// Polls until `arrived`; false if the wait was given up.
template <typename Condition>
INLINE bool wait_for(Channel channel, u32 peer, Condition arrived) {
    for (Watchdog watchdog; !arrived();)
        if (watchdog.is_due() && watchdog.gives_up(channel, peer)) return false;
    return true;
}

// Waits until flag `index` in a peer's mailbox has reached `count`, and then sees all that the peer did before.
INLINE bool wait_for_flag(Channel channel, u32 peer, u32 index, u32 count) {
    u64 address = channel.inbox(channel.slot_of(peer)) + (FLAGS_OFFSET + 8 * index);
    auto is_raised = [&](u64 word) { return channel.has_reached(word, count); };
    return wait_for(channel, peer, [&] { return gpu::acquire_if<u64>(address, is_raised); });
}

}  // namespace weftline
