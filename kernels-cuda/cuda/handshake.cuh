// The start and the end of a piece, as hal-core's `exec::channel` lays them down.
#pragma once
#include "watch.cuh"

// Headers belong to the last threads, which short transfers leave idle.
INLINE u32 my_mailbox() { return THREADS - 1 - threadIdx.x; }
INLINE bool has_peer() { return my_mailbox() < piece.peers && peer_of_mailbox(my_mailbox()) != piece.batch.me; }

// Counts the starts and ends of pieces on this worker's queue, which pieces of any channel may use.
INLINE u64 queue_counter() { return piece.batch.arena + PREFIX_QUEUE_COUNTERS + 8 * piece.worker; }

// One thread takes the channel and fills in `piece`.
INLINE void open_piece(u32 channel) {
    const Job& job = piece.job;
    u64 own = piece.batch.arena + job.own + channel * job.channel_stride;
    u64 counter = job.role == ALONE ? 0 : count_and_fetch(own);
    u64 on_queue = piece.batch.wire == 0 ? 0 : count_and_fetch(queue_counter());
    bool stopped = poll32(piece.batch.arena + PREFIX_STOPPED) != 0, overlaps = (counter | on_queue) & 1;
    describe_piece(channel, job.role == ALONE ? 0 : sequence_after(piece.batch.origin, counter));
    if (overlaps && !stopped) report(OVERLAP, NOBODY);
    piece.stopped = stopped || overlaps;
}

INLINE void close_piece() {
    if (piece.batch.wire != 0) count_up(queue_counter());
    if (piece.job.role != ALONE) count_up(piece.own);
    piece.follows = true;
}

// Zeroes the flags and packets of the other half.
OUTLINE void scrub() {
    const Job& job = piece.job;
    u32 other = ~u32(piece.sequence) & 1;
    u64 mailboxes = piece.own + COUNTER_SIZE + other * job.mailboxes;
    u64 packets = piece.own + COUNTER_SIZE + 2 * job.mailboxes + other * job.packets;
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < job.mailboxes; at += 16 * THREADS)
        if (at % MAILBOX_SIZE >= FLAGS_OFFSET) push_pair(mailboxes + at, {0, 0});
    if (job.role == SENDER) return;
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < job.packets; at += 16 * THREADS) push_pair(packets + at, {0, 0});
}

// Stores this rank's header at its peers. False if this thread gave up a wait.
INLINE bool greet() {
    const Job& job = piece.job;
    bool follows = piece.follows;
    u64 sequence = piece.sequence;
    if (piece.peers != 0 && scrubs(sequence)) {
        scrub();
        __syncthreads();
        follows = true;
    }
    if (!has_peer()) return true;
    u32 member = peer_of_mailbox(my_mailbox());
    if (job.role == SENDER) {
        u64 previous = piece.own + COUNTER_SIZE + (~u32(sequence) & 1) * job.mailboxes;
        if (!wait_for(member, [&] { return Header::has_begun(previous, sequence - 1); })) return false;
    }
    // The header tells peers that all earlier pieces are over. Between launches the stream sees to that.
    if (follows) fence_system();

    u64 input = 0, output = 0, offered = job.direct.lanes != 0;
    if (offered) {
        input = piece.image[job.peers_at + 2 * member];
        output = piece.image[job.peers_at + 2 * member + 1];
    }
    u64 signature[3] = {job.signature[0], count_for(member, 0), job.signature[2]};
    Header::push(mailbox_at(member), sequence, signature, offered, input, output);
    return true;
}

enum Greeting : u32 { FAILED, STAGED, OFFERED };

// Waits for the header of this thread's peer, if it has one, and notes the peer's buffers.
OUTLINE Greeting await_greeting() {
    if (!has_peer() || piece.job.role == SENDER) return OFFERED;
    u32 member = peer_of_mailbox(my_mailbox());
    u64 mailbox = mailbox_from(member), sequence = piece.sequence;
    Header header;
    if (!wait_for(member, [&] { return (header = Header::poll(mailbox)).is_of(sequence); })) return FAILED;
    if (!agrees(header, member)) return FAILED;
    if (!header.offers() || piece.job.direct.lanes == 0) return STAGED;
    acquire64(mailbox);  // Orders the reads of the peer's input after its header.
    peer_buffers[member] = {header.input(), header.output()};
    return OFFERED;
}
