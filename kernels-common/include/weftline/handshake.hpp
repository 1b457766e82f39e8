// The start and the end of a piece, for every kernel. hal-core's `exec::channel` says why each part is needed.
//
// One thread claims the channel, and after a barrier the block prepares it. A thread for each peer then sends the header,
// and awaits the peer's before the piece ends. After a last barrier, one thread releases the channel.
#pragma once
#include "watchdog.hpp"

namespace weftline {

// The mailbox slots belong to the last threads, which short transfers leave idle. This is the thread's first.
INLINE u32 my_slot() { return gpu::thread_count() - 1 - gpu::thread_index(); }

INLINE u64 sequence_after(const Batch& batch, u64 counter) { return batch.origin + (counter >> 1) + 1; }

// The thread that will claim a launch's first channel calls this first.
INLINE void heed_halt(const Batch& batch) {
    if constexpr (!gpu::COPIES_HALT) has_stopped(batch);
}

// `counter` is what the channel's counter held before the thread added 1. An odd one belongs to a running launch.
// Returns it, made odd if the piece must not start.
INLINE u64 claim_channel(Channel channel, u64 counter) {
    bool stopped = gpu::poll<u32>(channel.batch.arena + prefix::STOPPED) != 0;
    channel.sequence = sequence_after(channel.batch, counter);
    if (is_rare(counter & 1 && !stopped)) report(channel, OVERLAP, NOBODY);
    return counter | stopped;
}

INLINE void release_channel(Channel channel) { gpu::count(channel.own, 1); }

// Zeroes the flags and LL slots of the other half.
OUTLINE void scrub(Channel channel) {
    const Work& work = channel.work;
    u64 mailboxes = channel.own + channel.mailboxes_at(channel.half() ^ 1), ll = channel.own + channel.ll_at(channel.half() ^ 1);
    u32 first = 16 * gpu::thread_index(), stride = 16 * gpu::thread_count();
#pragma unroll 1
    for (u32 at = first; at < work.mailboxes; at += stride)
        if (at % MAILBOX_SIZE >= FLAGS_OFFSET) gpu::push_pair(mailboxes + at, {0, 0});
#pragma unroll 1
    for (u32 at = first; at < (work.role == SENDER ? 0 : work.ll); at += stride) gpu::push_pair(ll + at, {0, 0});
}

// The whole block calls this before any header is sent.
INLINE void prepare_channel(Channel channel) {
    if (!is_rare(channel.sequence % SCRUB_PERIOD < 2)) return;
    scrub(channel);
    barrier_before_release();
    gpu::fence_release();  // Peers write the other half once they have seen the header, so the zeroes must be there first.
}

// A sender waits for no header of its own piece. It starts instead when the receiver has begun the piece before, and so has
// ended the last that used this half. False if the wait was given up.
INLINE bool await_free_half(Channel channel) {
    u64 previous = channel.own + channel.mailboxes_at(channel.half() ^ 1);
    auto has_begun = [&](u64 word) { return Header::is_word_of(word, channel.sequence - 1); };
    return wait_for(channel, channel.work.peer, [&] { return gpu::acquire_if<u64>(previous, has_begun); });
}

// `offer` is null, or this rank's input and output as the peer has mapped them.
INLINE void send_header(Channel channel, u32 peer, u64 outbox, const u64* offer = nullptr) {
    u64 input = offer != nullptr ? offer[0] : 0, output = offer != nullptr ? offer[1] : 0;
    auto word = [&](u64 value) { return (value & WORD_MASK) | channel.sequence << 56; };
    gpu::push_pair(outbox, {word(channel.work.signature[0]), word(channel.count_with(peer, false))});
    gpu::push_pair(outbox + 16, {word(channel.work.signature[2]), word(input)});
    gpu::push_pair(outbox + 32, {word(output), word(input >> 56 | output >> 56 << 8 | u64(offer != nullptr) << 16)});
    gpu::flush_stores();
}

// Whether a peer's header lets the direct plan run. Symmetric buffers must also have the same names as this rank's.
INLINE bool allows_direct(Channel channel, const Header& header) {
    if (!HAS_MULTICAST || !(channel.work.flags & SYMMETRIC)) return header.offers();
    const u64* names = channel.image + channel.work.peers_at;
    return header.offers() && header.input() == names[INPUT] && header.output() == names[OUTPUT];
}

INLINE void withdraw_header(Channel channel, u32 peer) { gpu::push<u64>(channel.outbox(peer) + 8, WORD_MASK | channel.sequence << 56); }

// Waits for the header in a mailbox slot. False if it does not come, or shows another call.
// If the wait ACQUIRES, the buffers that the peer offers may then be used. If not, the piece must be the block's last:
// only the kernel's end then puts the next piece's stores after the peer's scrub, and after its reads of that half.
template <bool ACQUIRES>
INLINE bool await_header(Channel channel, u32 slot, u32 peer, Header& header) {
    u64 inbox = channel.inbox(slot);
    auto is_current = [&](u64 word) { return Header::is_word_of(word, channel.sequence); };
    auto has_come = [&] {
        header = Header::poll(inbox);
        bool has_acquired = !ACQUIRES || gpu::acquire_if<u64>(inbox, is_current);
        return has_acquired && header.is_of(channel.sequence);
    };
    return wait_for(channel, peer, has_come) && agrees(channel, header, peer);
}

INLINE bool await_header(Channel channel, u32 slot, u32 peer) {
    Header header;
    return await_header<false>(channel, slot, peer, header);
}

}  // namespace weftline
