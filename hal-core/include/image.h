// The launch image: every argument and plan of one launch, as 64-bit words.
// `src/exec/image` writes it. Fields named `_at` are word offsets.
// Whoever includes this defines INLINE as what marks a function for the device.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr u32 MAX_MEMBERS = 256;
constexpr u32 MAX_PLACES = 1024;
constexpr u32 NOBODY = MAX_MEMBERS;
constexpr u32 NO_PART = 1u << 22;

// The image starts with the batches. Each takes the next `workers` blocks or work-groups.
struct Batch {
    u64 arena;
    u64 status;
    u64 wire;
    u64 multicast;
    u64 timeout_ns;
    u64 origin;
    u32 queue_size;
    u32 workers;
    u32 jobs_at;
    u32 jobs;
    u32 arenas_at;
    u16 members;
    u16 me;
};
static_assert(sizeof(Batch) == 72, "the host's Batch");

struct Route {
    u32 plan_at;  // One word per lane, and then the steps.
    u32 lanes;    // 0 if the route is not offered.
    u32 chunk;
};

enum Role : u8 { COLLECTIVE, SENDER, RECEIVER, ALONE };
enum JobFlag : u8 { SCALAR_IN_MEMORY = 1, PATIENT = 2, PEER_COUNTS = 4, GATED = 8 };

struct Job {
    u64 signature[3];
    u64 input;
    u64 output;
    u64 result;  // Elements from the output's start. With PEER_COUNTS, the `ranks` parts after the first `ranks` instead.
    u64 scalar;  // If the job is GATED, the address of its gate.
    u64 longest;
    u64 stride;
    u64 total;
    u32 spans_at;  // Offset and count of each part, or 0 for even parts.
    u32 peers_at;  // Two words per member.
    u32 ranks;
    u32 pieces;
    Route staged;
    Route direct;
    u32 mailboxes, packets, scratch;
    u32 own, theirs, channel_stride;
    u16 channels, first_channel;
    u16 workers, first_worker;
    u16 tag;
    u16 peer;
    Role role;
    u8 flags;
    u16 element_shift;
};
static_assert(sizeof(Job) == 160, "the host's Job");

enum DataType : u32 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2 };
enum Operator : u32 { SUM, PRODUCT, MAX, MIN, AVERAGE, PREMULSUM };

template <u32 FIRST, u32 WIDTH>
INLINE u32 bits(u64 word) {
    return u32(word >> FIRST) & u32((1ull << WIDTH) - 1);
}

struct Lane {
    u64 word;
    INLINE u32 greatest_lag() const { return bits<0, 16>(word); }
    INLINE u32 steps_at() const { return bits<16, 24>(word); }  // From the start of the plan.
    INLINE u32 size() const { return bits<40, 24>(word); }
};

enum Action : u32 { MOVE, SIGNAL, WAIT, POST, SETTLE, NOTIFY, AWAIT };

// `size` words follow a step. Move: `count` transfers, then their places, and then, if the step has
// weights, a word for each place: a source's weight, a target's divisor, or 0. Signal and wait: a turn,
// then `count` flags. Post and settle: `count` pairs of a place and a message. Await: none, and
// `count` is the member.
struct Step {
    u64 word;
    INLINE u32 action() const { return bits<0, 4>(word); }
    INLINE bool last_only() const { return bits<4, 1>(word); }
    INLINE bool has_packets() const { return bits<5, 1>(word); }
    INLINE bool has_weights() const { return bits<7, 1>(word); }
    INLINE u32 lag() const { return bits<16, 16>(word); }
    INLINE u32 count() const { return bits<32, 16>(word); }
    INLINE u32 size() const { return bits<48, 16>(word); }
    // Of a move.
    INLINE u32 places() const { return (size() - count()) >> has_weights(); }
};

struct Transfer {
    u64 word;
    INLINE u32 first_place() const { return bits<0, 10>(word); }
    INLINE u32 sources() const { return bits<10, 10>(word); }
    INLINE u32 targets() const { return bits<20, 10>(word); }
    INLINE bool finishes() const { return bits<30, 1>(word); }
    // The part in the image; the chunk's size in bytes once the step is resolved.
    INLINE u32 extent() const { return bits<32, 32>(word); }
};

enum PlaceKind : u32 { INPUT, OUTPUT, SCRATCH, PACKETS_IN, PACKETS_OUT, SWITCH, WIRE };

struct Place {
    u64 word;
    INLINE u32 kind() const { return bits<0, 3>(word); }
    INLINE u32 member() const { return bits<3, 9>(word); }
    INLINE u32 part() const { return bits<32, 32>(word); }
    INLINE u32 slot(u32 chunk) const {
        return part() + ((chunk * bits<18, 6>(word) + bits<24, 6>(word)) & bits<12, 6>(word));
    }
};

struct Turn {
    u64 word;
    INLINE i64 at(u32 chunk) const { return i64(chunk) * bits<0, 32>(word) + i32(bits<32, 32>(word)); }
};

struct Flag {
    u64 word;
    INLINE u32 member() const { return bits<0, 16>(word); }
    INLINE u32 index() const { return bits<16, 16>(word); }
    INLINE u32 guard() const { return bits<32, 32>(word); }
};

struct Message {
    u64 word;
    INLINE u32 peer() const { return bits<0, 24>(word); }
    INLINE u32 stream() const { return bits<24, 3>(word); }
    INLINE bool receives() const { return bits<27, 1>(word); }
    INLINE bool guarded() const { return bits<28, 1>(word); }
    INLINE u32 extent() const { return bits<32, 32>(word); }
};
