// What the fast paths share: a block that runs one piece, on the channel of the same number. They speak the interpreter's
// protocol, so the ranks of one call may each use a different kernel. hal-core's `exec::image` makes their parameters.
#pragma once
#include "arithmetic.hpp"
#include "ending.hpp"

namespace weftline {

// Claims and prepares the channel, and fills in its sequence number. `counter` is in shared memory.
// False, in every thread, if the session's work must stop.
INLINE bool open_channel(Channel& channel, u64& counter) {
    if (my_slot() == 0) {
        heed_halt(channel.batch);
        counter = claim_channel(channel, channel.work.role == ALONE ? 0 : gpu::fetch_add<u64>(channel.own, 1));
    }
    gpu::barrier();
    u64 claimed = counter;
    channel.sequence = sequence_after(channel.batch, claimed);
    if (is_rare(claimed & 1)) return false;
    if (channel.work.role != ALONE) prepare_channel(channel);
    return true;
}

// Ends the block's work. False, in every thread, if any has `failed`.
INLINE bool close_channel(Channel channel, bool failed) {
    if (is_rare(barrier_before_release(failed))) return false;
    gpu::admit_next_launch();
    // Two warps, if there are, so that neither waits for the other's atomic.
    if (gpu::thread_index() == 0 && channel.work.role != ALONE) release_channel(channel);
    if (gpu::thread_index() == gpu::WARP_SIZE % gpu::thread_count()) count_out(channel.batch);
    return true;
}

// Reads DEPTH words from each LL slot whose bit is in `polled`, again and again until their packets have landed.
// `address(slot, word)` says where, `has` says which of the words exist, and `writer` gives a slot's local rank. All others
// keep what `words` holds.
template <u32 BREADTH, u32 DEPTH, typename Address, typename Has, typename Writer>
INLINE bool gather_from(Channel channel, Address address, u32 polled, Has has, Writer writer, u64 (&words)[BREADTH][DEPTH]) {
    u32 tag = channel.tag();
    Pair data[BREADTH][DEPTH];
    auto each = [&](auto visit) {
#pragma unroll
        for (u32 i = 0; i < BREADTH * DEPTH; i++) visit(i / DEPTH, i % DEPTH);
    };
    for (Watchdog watchdog;;) {
        // The packets are made again after each inspection, which can then use their registers.
        each([&](u32 s, u32 u) { data[s][u] = packets_of(words[s][u], tag); });
        u32 differs, late = 0;
        do {
            differs = 0;
            each([&](u32 s, u32 u) { gpu::poll_pair_if(polled >> s & 1 && (u == 0 || has(u)), address(s, u), data[s][u]); });
            each([&](u32 s, u32 u) { differs |= (u32(data[s][u].low >> 32) ^ tag) | (u32(data[s][u].high >> 32) ^ tag); });
        } while (differs != 0 && !watchdog.is_due());
        if (!is_rare(differs != 0)) break;
        each([&](u32 s, u32 u) { late = has_landed(data[s][u], tag) ? late : s; });
        if (watchdog.gives_up(channel, writer(late))) return false;
    }
    each([&](u32 s, u32 u) { words[s][u] = payload(data[s][u]); });
    return true;
}

// The same, where a thread's words are a warp's width apart.
template <u32 BREADTH, u32 DEPTH, typename Has, typename Writer>
INLINE bool gather(Channel channel, const u64 (&slots)[BREADTH], u32 polled, Has has, Writer writer, u64 (&words)[BREADTH][DEPTH]) {
    return gather_from(channel, [&](u32 s, u32 u) { return slots[s] + WIDE_ROW * u; }, polled, has, writer, words);
}

// The 8 bytes at `at` in a buffer that is aligned to 8, or those of them that lie before `end`.
INLINE u64 load_word(u64 buffer, u32 at, u32 end) {
    u64 word = at + 8 <= end ? gpu::load<u64>(buffer + at) : 0;
    if (is_rare(end - at - 1 < 7)) word = load_ragged(buffer + at, end - at);
    return word;
}

INLINE void store_word(u64 buffer, u32 at, u32 end, u64 word) {
    if (at + 8 <= end) gpu::store<u64>(buffer + at, word);
    if (is_rare(end - at - 1 < 7)) store_ragged(buffer + at, end - at, word);
}

// A sum or an average of F32, BF16 or F16. The host sends other reductions to the interpreter.
struct CommonSum {
    u32 type;
    Fold fold;

    INLINE explicit CommonSum(const Work& work) : type(work.data_type), fold{SUM, false, work.op == AVERAGE ? work.ranks : 0} {}

    // Elements of -0. Adding them changes nothing, so they stand for sources that are not there.
    INLINE u64 nothing() const { return type == F32 ? 0x8000000080000000 : 0x8000800080008000; }

    // Calls `visit` with a value of the type's format.
    template <typename Visit>
    INLINE auto with_format(Visit visit) const {
        return type == F32 ? visit(Float32{}) : type == BF16 ? visit(BFloat16{}) : visit(Float16{});
    }
};

}  // namespace weftline
