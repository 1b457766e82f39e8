// The kernel for the shortest and commonest plan: send the input to every member as packets, and sum what they send.
//
// Such a call takes as long as one thread needs for its instructions. So each thread has just 8 bytes, and all
// addresses are at fixed places in the parameter, which hal-cuda's `executor/exchange.rs` fills in.
#pragma once
#include "brief.cuh"

// The lists are by member, and for channel 0 and half 0.
struct Exchange {
    Batch batch;
    Job job;
    u32 size, chunk;  // In bytes.
    u64 peers;        // A bit for each.
    u64 outboxes[EXCHANGE_MEMBERS], inboxes[EXCHANGE_MEMBERS], mailboxes[EXCHANGE_MEMBERS];
};
static_assert(sizeof(Exchange) == sizeof(Batch) + sizeof(Job) + 16 + 24 * EXCHANGE_MEMBERS, "the host's Exchange");

// Replaces `word` with the sum of all members' words.
template <u32 MEMBERS>
INLINE bool swap_and_add(const Exchange& call, const Brief& brief, u64& word) {
    u32 offset = brief.packets() + 16 * threadIdx.x, peers = call.peers;
    Sum sum(call.job);
    u64 inboxes[MEMBERS], words[MEMBERS][1];
#pragma unroll
    for (u32 m = 0; m < MEMBERS; m++) push_pair_if(peers >> m & 1, call.outboxes[m] + offset, packets_of(word, tag_of(brief.sequence)));
#pragma unroll
    for (u32 m = 0; m < MEMBERS; m++) {
        inboxes[m] = call.inboxes[m] + offset;
        words[m][0] = m == call.batch.me ? word : sum.nothing();
    }
    if (!brief.gather(inboxes, peers, [](u32) { return true; }, [](u32 member) { return member; }, words)) return false;
    word = sum.with_format([&](auto format) {
        Fold fold{SUM, false, sum.divisor};
        Unit<decltype(format)> unit;
#pragma unroll
        for (u32 m = 0; m < MEMBERS; m++) unit.take(m == 0, words[m][0], fold);
        return unit.finish(fold);
    });
    return true;
}

// False, in every thread, if the block has given up.
INLINE bool exchange(const Exchange& call) {
    Brief brief(call.batch, call.job, blockIdx.x);
    u32 start = blockIdx.x * call.chunk, at = start + 8 * threadIdx.x, end = min(start + call.chunk, call.size);
    u32 member = my_mailbox(), members = call.batch.members;
    bool greets = member < members && member != call.batch.me, failed = false;
    u64 mailbox = greets ? call.mailboxes[member] : 0;

    await_earlier_launches();
    // The data and the counter are on their way together.
    u64 word = load_word(call.job.input, at, end);
    if (!brief.open()) return false;
    if (greets) brief.greet(mailbox);
    if (at < end) {
        failed = !(members == 2   ? swap_and_add<2>(call, brief, word)
                   : members <= 4 ? swap_and_add<4>(call, brief, word)
                                  : swap_and_add<EXCHANGE_MEMBERS>(call, brief, word));
        if (!failed) store_word(call.job.output, at, end, word);
    }
    if (greets && !failed) failed = !brief.await_greeting(member, member);
    // The headers come before the data, and show that the peers are running.
    if (member < 32) {
        __syncwarp();
        admit_next_launch();
    }
    return brief.close(failed);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_exchange(const Exchange __grid_constant__ call) {
    if (!exchange(call)) abandon(call.batch, [&] { poison_result(call.job, nullptr); });
}
