// What bounds every wait: the host's status, the peers' headers and the deadline.
#pragma once
#include "worker.hpp"

enum Cause : u32 { TIMEOUT = 1, MISMATCH, PEER_GONE, OVERLAP };

// A header is six words, each with 56 bits of content below the low byte of its piece's sequence number.
constexpr u32 HEADER_WORDS = 6;
INLINE u64 content(u64 word) { return word << 8 >> 8; }
INLINE bool is_from(u64 word, u64 sequence) { return word >> 56 == (sequence & 0xff); }

INLINE bool has_header(u64 mailbox, u64 sequence) {
    bool is_whole = true;
#pragma unroll
    for (u32 i = 0; i < HEADER_WORDS; i++) is_whole &= is_from(peek<u64>(mailbox + 8 * i), sequence);
    return is_whole;
}

INLINE u64 expected_word(const Worker& w, u32 member, u32 i) {
    return i == 1 && member != NOBODY ? w.count_with(member, true) : w.job().signature[i];
}

// Whether the header that has come from `member` shows this rank's call.
INLINE bool agrees_with(const Worker& w, u32 member) {
    u64 difference = 0, mailbox = w.inbox(member);
#pragma unroll
    for (u32 i = 0; i < 3; i++) difference |= peek<u64>(mailbox + 8 * i) ^ expected_word(w, member, i);
    return content(difference) == 0;
}

// Stops the communicator's work for good, and says whether it was running.
INLINE bool stop(const Worker& w) {
    w.fail();
    return counter<u32>(w.batch().arena + prefix::STOPPED).exchange(1) == 0;
}

// Tells the host why work has stopped, unless another item was first.
INLINE void report(const Worker& w, u32 cause, u32 member) {
    if (!stop(w)) return;
    u64 words = w.batch().status;
    poke<u64>(words + status::PEER, member == NOBODY ? ~0ull : member);
    poke<u64>(words + status::SEQUENCE, w.piece->sequence);
#pragma unroll 1
    for (u32 i = 0; i < 3; i++) {
        poke<u64>(words + status::OURS + 8 * i, expected_word(w, member, i));
        poke<u64>(words + status::THEIRS + 8 * i, cause == MISMATCH ? peek<u64>(w.inbox(member) + 8 * i) : 0);
    }
    release();  // The host reads the details once it sees the cause.
    poke<u32>(words + status::CAUSE, cause);
    release();
}

// A wait this long is noted in the status, for the host to warn of.
constexpr u64 STALL_AFTER_NS = 50'000'000;

// The state of one long wait.
class Vigil {
    // The clock advances in steps, so a reading may be old. Time counts from the first step that is seen.
    u64 reading = 0;
    u32 steps_seen = 0;
    u32 suspect = NOBODY;

    INLINE u64 elapsed(const Worker& w) {
        u64 now = peek<u64>(w.clock);
        if (steps_seen < 2 && now != reading) {
            reading = now;
            steps_seen++;
        }
        return now - reading;
    }

public:
    // Looks for a reason why `awaited` will never deliver, and fails the worker if there is one.
    INLINE bool finds_no_hope(const Worker& w, u32 awaited) {
        if (peek<u32>(w.batch().arena + prefix::STOPPED) | peek<u32>(w.batch().status + status::HALT)) {
            stop(w);
            return true;
        }
        // A member that has not even started is to blame, whoever this wait is for.
        u32 late = NOBODY, lost = NOBODY, odd = NOBODY;
        u64 gone = w.batch().status + status::GONE;
        if (awaited != NOBODY && peek<u32>(gone + 4 * awaited)) lost = awaited;
#pragma unroll 1
        for (u32 member = w.end_of_peers(); member-- > w.first_peer();) {
            if (member == w.batch().me) continue;
            if (!has_header(w.inbox(member), w.piece->sequence)) {
                late = member;
                if (peek<u32>(gone + 4 * member)) lost = member;
            } else if (!agrees_with(w, member)) {
                odd = member;
            }
        }
        if (late == NOBODY) late = awaited;
        // The network engine gets a second to name the peer of a late message.
        u64 allowed = w.batch().timeout_ns + (late == NOBODY ? 1'000'000'000 : 0);
        u64 waited = elapsed(w), is_patient = (w.job().flags & PATIENT) != 0;
        bool is_overdue = waited > allowed && !is_patient;
        if (waited >= STALL_AFTER_NS) {
            u64 note = w.batch().status + status::STALL;
            poke(note, is_patient << 56 | w.job().signature[0]);
            poke(note + 8, w.job().signature[1]);
            poke(note + 16, waited >> 9 << 9 | late);
        }
        // A member's last stores may have landed just before its mark, so the wait gets one more look.
        bool is_lost = lost != NOBODY && lost == suspect;
        suspect = lost;
        if (odd == NOBODY && !is_lost && !is_overdue) return false;
        report(w, odd != NOBODY ? MISMATCH : is_lost ? PEER_GONE : TIMEOUT, odd != NOBODY ? odd : is_lost ? lost : late);
        return true;
    }
};

// Polls until `has_come`, which orders nothing. False if the wait was given up.
template <typename Condition>
INLINE bool await(const Worker& w, u32 member, Condition has_come) {
    // A look at the status crosses PCIe, so it is rare.
    constexpr u32 POLLS_PER_LOOK = 1024;
    Vigil vigil;
#pragma unroll 1
    for (u32 polls = 1; !has_come(); polls++) {
        if (polls % POLLS_PER_LOOK == 0 && vigil.finds_no_hope(w, member)) return false;
        refresh();
    }
    return true;
}
