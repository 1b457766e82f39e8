// The switch, as loops over the memory that is bound to the multicast object.
#pragma once
#include "arithmetic.cuh"
#include "driver.h"
#include "piece.cuh"

// The trial at set-up runs alone, so it does not meet the member's loss.
#define REPLICAS(address)                                              \
    (running.switching == Switching::ByLoop ? u32(piece.batch.members) \
                                            : replica_count(address) - (piece.job.role != ALONE && has_trouble("switch_loses_a_member_later")))
#define REPLICA(address, member) \
    (running.switching == Switching::ByLoop ? replica_in_arena(address, member) : replica_address(address, member))
#define load_switched_word load_replicas
#define load_switched_pair load_replica_pairs
#include "../looped-multicast/multimem.cuh"
#undef load_switched_word
#undef load_switched_pair

// PTX does not say what the switch's minimum and maximum make of a NaN, or its sum of a subnormal, so a test can have
// them lose those.
template <typename Format, u32 OP, bool SIGNED = false>
u64 load_switched_word(u64 address) {
    u64 word = load_replicas<Format, OP, SIGNED>(address);
    if (std::is_same_v<Format, Single> && has_trouble("switch_flushes_subnormals")) {
        for (u32 at = 0; at < 64; at += 32)
            if ((word >> at & 0x7f800000) == 0) word &= ~(0x7fffffull << at);
    }
    if (Format::BITS != 16 || OP == SUM || !has_trouble("switch_drops_nan")) return word;
    for (u32 at = 0; at < 64; at += 16)
        if (u16(word >> at) == 0x7fff) word &= ~(0xffffull << at);
    return word;
}

template <typename Format, u32 OP>
Pair load_switched_pair(u64 address) {
    if (address % 16 != 0) undefined("a 16-byte multimem load is misaligned");
    return {load_switched_word<Format, OP>(address), load_switched_word<Format, OP>(address + 8)};
}
