// What bounds every wait: the host's status, the peers' headers and the deadline.
#pragma once
#include "piece.cuh"

enum Cause : u32 { TIMEOUT = 1, MISMATCH, PEER_GONE, OVERLAP, WITHDRAWN };

struct Status {
    u32 halt;
    u32 cause;
    u64 peer;
    u64 sequence;
    u64 ours[3];
    u64 theirs[3];
    u32 gone[MAX_MEMBERS];
    u64 stall[3];
    u64 hold;
};

constexpr u64 WORD_MASK = (1ull << 56) - 1;
constexpr u64 MILLISECOND = 1000000, SECOND = 1000 * MILLISECOND;

struct Header {
    Pair words[3];

    static INLINE Header poll(u64 mailbox) {
        return {{poll_pair(mailbox), poll_pair(mailbox + 16), poll_pair(mailbox + 32)}};
    }
    static INLINE void push(u64 mailbox, u64 sequence, const u64* signature, u64 offered, u64 input, u64 output) {
        auto word = [&](u64 value) { return (value & WORD_MASK) | sequence << 56; };
        push_pair(mailbox, {word(signature[0]), word(signature[1])});
        push_pair(mailbox + 16, {word(signature[2]), word(input)});
        push_pair(mailbox + 32, {word(output), word(input >> 56 | output >> 56 << 8 | offered << 16)});
    }
    // Replaces the count with one that no call has.
    static INLINE void withdraw(u64 mailbox, u64 sequence) { push64(mailbox + 8, WORD_MASK | sequence << 56); }
    INLINE bool is_withdrawn() const { return (words[0].high & WORD_MASK) == WORD_MASK; }

    // Whether the peer has begun that piece, and so has ended all before it.
    static INLINE bool has_begun(u64 mailbox, u64 sequence) { return u8(acquire64(mailbox) >> 56) == u8(sequence); }

    INLINE bool shows(u64 kinds, u64 count, u64 digest) const {
        return (((words[0].low ^ kinds) | (words[0].high ^ count) | (words[1].low ^ digest)) & WORD_MASK) == 0;
    }
    // Whether the peer offers a direct plan, and the buffers for that.
    INLINE bool offers() const { return bits<16, 1>(words[2].high); }
    INLINE u64 input() const { return (words[1].high & WORD_MASK) | words[2].high << 56; }
    INLINE u64 output() const { return (words[2].low & WORD_MASK) | words[2].high >> 8 << 56; }

    INLINE bool is_of(u64 sequence) const {
        u64 tag = sequence << 56, differs = 0;
#pragma unroll
        for (u32 i = 0; i < 3; i++) differs |= (words[i].low ^ tag) | (words[i].high ^ tag);
        return differs >> 56 == 0;
    }
};

// The count that `member` must show (side 1), or that it is shown (side 0).
INLINE u64 count_for(u32 member, u32 side) {
    const Job& job = piece.job;
    return job.flags & PEER_COUNTS ? piece.image[job.peers_at + 2 * member + side] : job.signature[1];
}

// Stops this communicator's work for good. Only the first to fail writes the details.
OUTLINE void report(Cause cause, u32 member, u64 kinds = 0, u64 count = 0, u64 digest = 0) {
    if (atomicCAS(reinterpret_cast<u32*>(piece.batch.arena + PREFIX_STOPPED), 0, 1) != 0) return;
    volatile Status* status = reinterpret_cast<Status*>(piece.batch.status);
    status->peer = member == NOBODY ? ~0ull : member;
    status->sequence = piece.sequence;
    status->ours[0] = piece.job.signature[0];
    status->ours[1] = count_for(member == NOBODY ? 0 : member, 1);
    status->ours[2] = piece.job.signature[2];
    status->theirs[0] = kinds;
    status->theirs[1] = count;
    status->theirs[2] = digest;
    fence_system();  // The host reads the details once it sees the cause.
    status->cause = cause;
}

INLINE bool is_gone(u32 member) { return acquire32(piece.batch.status + offsetof(Status, gone) + 4 * member) != 0; }

// Whether the communicator's work has stopped, here or on the host's word.
INLINE bool has_stopped() {
    u64 stopped = piece.batch.arena + PREFIX_STOPPED;
    if (poll32(stopped) != 0) return true;
    if (poll32(piece.batch.status + offsetof(Status, halt)) == 0) return false;
    push32(stopped, 1);
    return true;
}

// Stops because a member has taken back memory that the piece needs. That member knows why, so its word gets a second
// to reach the host first.
OUTLINE void report_withdrawal(u32 member) {
    for (u64 start = now_ns(); !has_stopped(); doze()) {
#pragma unroll 1
        for (u32 other = 0; other < piece.batch.members; other++)
            if ((member == NOBODY || member == other) && is_gone(other)) return report(PEER_GONE, other);
        if (now_ns() - start > SECOND) return report(WITHDRAWN, member);
    }
}

// Whether an arrived header shows this rank's call. If not, that is reported.
INLINE bool agrees(const Header& header, u32 member) {
    if (header.shows(piece.job.signature[0], count_for(member, 1), piece.job.signature[2])) return true;
    if (header.is_withdrawn()) report_withdrawal(member);
    else report(MISMATCH, member, header.words[0].low, header.words[0].high, header.words[1].low);
    return false;
}

// A wait's start and its suspect share a word, to spare registers in the loops that poll:
// the time without its low 9 bits, and there the member last seen gone.
constexpr u64 SUSPECT_MASK = 511;
constexpr u64 GIVE_UP = ~0ull;

// From then on, the host is told of a wait at every look.
constexpr i64 STALL_NS = 50000000;

// One slow look at why `awaited` has not delivered. Returns the wait's next state, or GIVE_UP.
OUTLINE u64 inspect(u64 state, u32 awaited) {
    const Batch& batch = piece.batch;
    if (has_stopped()) return GIVE_UP;

    // A member that has not even started is the cause, whoever this wait is for.
    u32 absent = NOBODY, lost = awaited != NOBODY && is_gone(awaited) ? awaited : NOBODY;
#pragma unroll 1
    for (u32 mailbox = 0; mailbox < piece.peers; mailbox++) {
        u32 member = peer_of_mailbox(mailbox);
        if (member == batch.me) continue;
        Header header = Header::poll(mailbox_from(member));
        if (header.is_of(piece.sequence)) {
            if (!agrees(header, member)) return GIVE_UP;
        } else {
            absent = min(absent, member);
            if (is_gone(member)) lost = member;
        }
    }
    // Its last writes came before it was marked, so it is lost only if they are still missing next time.
    if (lost != NOBODY && state != 0 && (state & SUSPECT_MASK) == lost) {
        report(PEER_GONE, lost);
        return GIVE_UP;
    }
    u64 now = now_ns(), start = (state == 0 ? now : state) & ~SUSPECT_MASK;
    u32 blamed = absent != NOBODY ? absent : awaited;
    if (i64(now - start) > STALL_NS) {
        volatile u64* stall = reinterpret_cast<Status*>(batch.status)->stall;
        stall[0] = piece.job.signature[0] | u64((piece.job.flags & PATIENT) != 0) << 56;
        stall[1] = piece.job.signature[1];
        stall[2] = ((now - start) & ~SUSPECT_MASK) | blamed;
    }
    // The network engine knows whom a message is waiting for, so it gets a second to say so first.
    u64 limit = batch.timeout_ns + (blamed == NOBODY ? SECOND : 0);
    if (!(piece.job.flags & PATIENT) && i64(now - start) > i64(limit)) {
        report(TIMEOUT, blamed);
        return GIVE_UP;
    }
    return start | lost;
}

struct Watch {
    // About a millisecond of polls, since an inspection reads host memory.
    static constexpr u32 POLLS = 2048;
    u32 polls = 0;
    u64 state = 0;

    INLINE bool is_due() {
        between_polls();
        return ++polls % POLLS == 0;
    }
    INLINE bool gives_up(u32 awaited) { return (state = inspect(state, awaited)) == GIVE_UP; }
};

// Polls until `arrived`; false if the wait was given up.
template <typename Condition>
INLINE bool wait_for(u32 member, Condition arrived) {
    for (Watch watch; !arrived();)
        if (watch.is_due() && watch.gives_up(member)) return false;
    return true;
}
