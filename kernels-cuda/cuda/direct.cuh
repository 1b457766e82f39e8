// A quick way through a launch of one job whose direct plan is one copy or sum, and then a flag to and from every
// peer. hal-cuda's `executor/direct.rs` recognises it. Only the handshake shows whether the plan may run, so this
// is part of the interpreter's kernel, which takes over if not.
//
// A launch ends only when all its blocks have their peers' flags, so the blocks may share the transfer in any way.
#pragma once
#include "brief.cuh"

struct Direct {
    Batch batch;
    Job job;
    // The transfer's size is a multiple of 16 bytes, and 0 if the launch has no such plan.
    u64 size;
    u64 source_offset, target_offset;  // In the inputs and the outputs.
    u32 sources, targets;              // A bit per member.
    u32 portion, portions;             // What a warp takes at a time, in bytes, and how many of those there are.
    // By member: its mailbox for this rank, and this rank's input and output as it sees them.
    u64 mailboxes[DIRECT_MEMBERS], views[DIRECT_MEMBERS][2];
};
static_assert(sizeof(Direct) == sizeof(Batch) + sizeof(Job) + 40 + 24 * DIRECT_MEMBERS, "the host's Direct");

// The transfer's sources and targets, in order.
__shared__ u64 direct_sources[DIRECT_MEMBERS], direct_targets[DIRECT_MEMBERS];

// Each thread has up to BREADTH times DEPTH loads in flight. `combine` makes one vector of BREADTH.
template <u32 BREADTH, u32 DEPTH, typename Combine>
INLINE void move_portion(const Direct& call, u32 portion, Pair absent, Combine combine) {
    u32 sources = __popc(call.sources), targets = __popc(call.targets);
    u64 start = u64(portion) * call.portion, end = min(start + call.portion, call.size), policy = cache_policy(false);
#pragma unroll 1
    for (u64 at = start + 16 * lane(); at < end; at += 512 * DEPTH) {
        Pair data[DEPTH][BREADTH];
#pragma unroll
        for (u32 i = 0; i < DEPTH * BREADTH; i++) {
            u32 u = i / BREADTH, s = i % BREADTH;
            data[u][s] = absent;
            load_pair_if(s < sources && at + 512 * u < end, direct_sources[s] + at + 512 * u, policy, data[u][s]);
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) data[u][0] = combine(data[u]);
#pragma unroll 2
        for (u32 t = 0; t < targets; t++) {
#pragma unroll
            for (u32 u = 0; u < DEPTH; u++)
                if (u == 0 || at + 512 * u < end) store_pair(direct_targets[t] + at + 512 * u, data[u][0], policy);
        }
    }
}

// After its first portion, a warp draws the next that nobody has. That keeps the accesses close together, which memory
// serves faster. There is one draw per portion, so the counter ends where it began.
template <u32 BREADTH, u32 DEPTH, typename Combine>
INLINE void sweep(const Direct& call, Pair absent, Combine combine) {
    u32 warps = WARPS * call.job.pieces;
#pragma unroll 1
    for (u32 portion = threadIdx.x / 32 * call.job.pieces + blockIdx.x; portion < call.portions;) {
        u32 drawn = call.portions > warps && lane() == 0 ? draw(call.batch.arena + PREFIX_DRAWS, call.portions - 1) : 0;
        move_portion<BREADTH, DEPTH>(call, portion, absent, combine);
        portion = warps + __shfl_sync(~0u, drawn, 0);
    }
}

template <u32 BREADTH, u32 DEPTH>
INLINE void sweep_sum(const Direct& call) {
    Sum sum(call.job);
    sum.with_format([&](auto format) {
        sweep<BREADTH, DEPTH>(call, {sum.nothing(), sum.nothing()}, [&](const Pair (&terms)[BREADTH]) {
            Fold fold{SUM, false, sum.divisor};
            Unit<decltype(format)> low, high;
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++) {
                low.take(s == 0, terms[s].low, fold);
                high.take(s == 0, terms[s].high, fold);
            }
            return Pair{low.finish(fold), high.finish(fold)};
        });
    });
}

// Exchanges headers with this thread's member, and notes its buffers. False if those are of no use here.
INLINE bool meet(const Direct& call, const Brief& brief, u32 member, bool& failed) {
    u64 input = call.job.input, output = call.job.output;
    if (member != call.batch.me) {
        Header header;
        brief.greet(call.mailboxes[member], call.views[member]);
        failed = !brief.await_greeting<true>(member, member, header);
        if (failed || !header.offers()) return false;
        input = header.input(), output = header.output();
    }
    u32 bit = 1 << member;
    input = call.sources & bit ? direct_sources[__popc(call.sources & (bit - 1))] = input + call.source_offset : 0;
    output = call.targets & bit ? direct_targets[__popc(call.targets & (bit - 1))] = output + call.target_offset : 0;
    return (input | output) % 16 == 0;
}

// How far a block has come with its first piece.
enum Start : u32 { UNOPENED, GREETED, GIVEN_UP, ENDED };

// `sequence` becomes the piece's, if that is opened. Unless one fails, all blocks decide alike, because they see the
// same buffers.
INLINE Start run_direct(const Direct& call, u64& sequence) {
    Brief brief(call.batch, call.job, blockIdx.x);
    u32 member = my_mailbox(), sources = __popc(call.sources);
    bool meets = member < call.batch.members, failed = false;

    await_earlier_launches();
    if (!brief.open()) return UNOPENED;
    sequence = brief.sequence;
    if (__syncthreads_or(meets && !meet(call, brief, member, failed))) return __syncthreads_or(failed) ? GIVEN_UP : GREETED;
    admit_next_launch();

    if (sources == 1) sweep<1, 4>(call, {}, [](const Pair (&only)[1]) { return only[0]; });
    else if (sources == 2) sweep_sum<2, 2>(call);
    else if (sources <= 4) sweep_sum<4, 1>(call);
    else sweep_sum<DIRECT_MEMBERS, 1>(call);

    __syncthreads();
    if (meets && member != call.batch.me) {
        u64 raised = u64(tag_of(sequence)) << 32 | 1, flag = brief.mailbox_from(member) + FLAGS_OFFSET;
        fence_system();  // Whoever sees the flag sees the block's transfer.
        push64(brief.mailbox_at(call.mailboxes[member]) + FLAGS_OFFSET, raised);
        failed = !brief.await([&] { return acquire64(flag) == raised; }, [&] { return member; });
    }
    return brief.close(failed) ? ENDED : GIVEN_UP;
}
