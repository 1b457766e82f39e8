// What the specialised kernels share: the handshake of a piece that has a block to itself, and waiting for packets.
// The protocol is the interpreter's, so ranks may differ in which kernel they use.
#pragma once
#include "abandon.cuh"
#include "arithmetic.cuh"
#include "handshake.cuh"

// Fills in `piece`, which only the rare paths read. Threads that do so at once write the same values.
OUTLINE void adopt(const Batch& batch, const Job& job, u64 sequence) {
    piece.batch = batch;
    piece.job = job;
    describe_piece(blockIdx.x - job.first_worker, sequence);
}

// Piece `p` of a job, which runs on channel `p`.
struct Brief {
    const Batch& batch;
    const Job& job;
    u32 channel;  // Its distance from channel 0.
    u64 own;
    u64 sequence = 0;

    INLINE Brief(const Batch& batch, const Job& job, u32 number)
        : batch(batch), job(job), channel(number * job.channel_stride), own(batch.arena + job.own + channel) {}

    INLINE u32 half() const { return sequence & 1; }
    INLINE u32 packets() const { return channel + half() * job.packets; }

    // Takes the channel. False, in every thread, if the communicator's work must stop.
    INLINE bool open() {
        __shared__ u64 shared_counter;
        if (threadIdx.x == THREADS - 1) {
            u64 counter = count_and_fetch(own);
            bool stopped = poll32(batch.arena + PREFIX_STOPPED) != 0;
            shared_counter = counter | stopped;
            if (counter & 1 && !stopped) {
                adopt(batch, job, sequence_after(batch.origin, counter));
                report(OVERLAP, NOBODY);
            }
        }
        __syncthreads();
        u64 counter = shared_counter;
        sequence = sequence_after(batch.origin, counter);
        if (counter & 1) return false;
        if (scrubs(sequence)) {
            adopt(batch, job, sequence);
            scrub();
            __syncthreads();
            fence_system();  // Peers write the other half once they have seen the header.
        }
        return true;
    }

    // Polls until `arrived`; false if the wait was given up. `suspect` gives the member that is waited for.
    template <typename Condition, typename Suspect>
    INLINE bool await(Condition arrived, Suspect suspect) const {
        for (Watch watch; !arrived();) {
            if (!watch.is_due()) continue;
            adopt(batch, job, sequence);
            if (watch.gives_up(suspect())) return false;
        }
        return true;
    }

    // `first` is a peer's mailbox for this rank, in channel 0 and half 0.
    INLINE u64 mailbox_at(u64 first) const { return first + (channel + half() * job.mailboxes); }
    INLINE u64 mailbox_from(u32 seat) const { return own + (COUNTER_SIZE + seat * MAILBOX_SIZE + half() * job.mailboxes); }

    INLINE void greet(u64 first) const { Header::push(mailbox_at(first), sequence, job.signature, 0, 0, 0); }
    INLINE void greet(u64 first, const u64 (&views)[2]) const { Header::push(mailbox_at(first), sequence, job.signature, 1, views[0], views[1]); }

    // False if the header does not come, or shows another call. If it ACQUIRES, the peer's input may then be read.
    template <bool ACQUIRES>
    INLINE bool await_greeting(u32 seat, u32 member, Header& header) const {
        u64 mailbox = mailbox_from(seat);
        auto has_come = [&] {
            header = Header::poll(mailbox);
            return (!ACQUIRES || Header::has_begun(mailbox, sequence)) & header.is_of(sequence);
        };
        if (!await(has_come, [&] { return member; })) return false;
        if (header.shows(job.signature[0], job.signature[1], job.signature[2])) return true;
        adopt(batch, job, sequence);
        return agrees(header, member);
    }

    INLINE bool await_greeting(u32 seat, u32 member) const {
        Header header;
        return await_greeting<false>(seat, member, header);
    }

    // Ends the block's work. False, in every thread, if any has `failed`.
    INLINE bool close(bool failed) const {
        if (__syncthreads_or(failed)) return false;
        admit_next_launch();
        if (threadIdx.x == 0) count_up(own);
        if (threadIdx.x == 32) count_out(batch);
        return true;
    }

    // Reads DEPTH words from each source whose bit is in `polled`, again and again until their packets have landed.
    // `has` says which of the words exist, and `writer` gives a source's member. All others keep what `words` holds.
    template <u32 BREADTH, u32 DEPTH, typename Has, typename Writer>
    INLINE bool gather(const u64 (&addresses)[BREADTH], u32 polled, Has has, Writer writer, u64 (&words)[BREADTH][DEPTH]) const {
        u32 tag = tag_of(sequence);
        Pair data[BREADTH][DEPTH];
        auto each = [&](auto visit) {
#pragma unroll
            for (u32 s = 0; s < BREADTH; s++) {
#pragma unroll
                for (u32 u = 0; u < DEPTH; u++) visit(s, u);
            }
        };
        each([&](u32 s, u32 u) { data[s][u] = packets_of(words[s][u], tag); });
        auto have_landed = [&] {
            u32 differs = 0;
            each([&](u32 s, u32 u) { poll_pair_if(polled >> s & 1 && (u == 0 || has(u)), addresses[s] + 512 * u, data[s][u]); });
            each([&](u32 s, u32 u) { differs |= (u32(data[s][u].low >> 32) ^ tag) | (u32(data[s][u].high >> 32) ^ tag); });
            return differs == 0;
        };
        auto suspect = [&] {
            u32 late = 0;
            each([&](u32 s, u32 u) { late = has_landed(data[s][u], tag) ? late : s; });
            return writer(late);
        };
        if (!await(have_landed, suspect)) return false;
        each([&](u32 s, u32 u) { words[s][u] = payload(data[s][u]); });
        return true;
    }
};

// The 8 bytes at `at` in a buffer that is aligned to 8, or those of them that lie before `end`.
INLINE u64 load_word(u64 buffer, u32 at, u32 end) {
    u64 word = at + 8 <= end ? load_data<u64>(buffer + at) : 0;
    if (end - at - 1 < 7) word = load_ragged(buffer + at, end - at);
    return word;
}

INLINE void store_word(u64 buffer, u32 at, u32 end, u64 word) {
    if (at + 8 <= end) store_data<u64>(buffer + at, word);
    if (end - at - 1 < 7) store_ragged(buffer + at, end - at, word);
}

// Only sums and averages of the common types come here; the host sends other reductions to the interpreter.
struct Sum {
    u32 type;
    u32 divisor;

    INLINE explicit Sum(const Job& job) : type(bits<8, 8>(job.signature[0])), divisor(bits<16, 8>(job.signature[0]) == AVERAGE ? job.ranks : 0) {}

    // Elements of -0. Adding them changes nothing, so they stand for sources that are not there.
    INLINE u64 nothing() const { return type == F32 ? 0x8000000080000000 : 0x8000800080008000; }

    // Calls `work` with a value of the type's format.
    template <typename Work>
    INLINE auto with_format(Work work) const {
        return type == F32 ? work(Single{}) : type == BF16 ? work(Brain{}) : work(Half{});
    }
};
