// What the executor asks of a device. A backend's platform header defines the macros INLINE and OUTLINE, includes
// `record.hpp`, and defines these in the namespace `weftline::gpu`. Addresses are `u64`.
//
//   thread_index(), thread_count()     This thread's number in its block, and the block's size: WARP_SIZE times a power of two.
//   barrier(), barrier_any(vote)       Wait for the block's threads, and order their accesses. The second says whether any voted true.
//   load<T>(address), store<T>(..)     Data of up to a Pair, aligned to its size. A barrier or a flag orders it.
//   poll<T>(address), push<T>(..)      A u32 or u64 that another device or the host shares: relaxed, and at system scope.
//   acquire_if<T>(address, holds)      Polls once and returns `holds(value)`. If that is true, the load has acquired at system scope.
//   fence_release()                    Orders all that the thread did, or saw through a barrier, before its later pushes, at system scope.
//   fence_full()                       The same, and it also keeps a later poll behind an earlier store.
//   fetch_add<T>(address, value)       A relaxed atomic on a u32 or u64 in this device's own memory. No atomic crosses a link.
//   now_ns(arena)                      A clock. A device that has none finds the host's at `prefix::CLOCK` in the arena.
//   trap()                             Ends the device's work with an error that the driver reports.
//
// The end of a kernel must release all that it did and acquire all that it polled, at system scope, as seen from the stream's
// next kernel. `tests/weak-memory` runs the executor on a model of these rules, and takes out each fence in turn.
//
// All below is optional: the platform header replaces one by defining its name. Floats must be compiled with no fused
// multiply-add, no flushed subnormal, and a correctly rounded division. Records are read in place, so strict aliasing must be off.
#pragma once
#include "record.hpp"

// A backend that declares multicast steps sets this to 1, and defines what `transfer.hpp` declares for them.
#ifndef HAS_MULTICAST
#define HAS_MULTICAST 0
#endif

namespace weftline::gpu {
namespace defaults {

// The threads whose accesses to neighbouring addresses the device serves together.
constexpr u32 WARP_SIZE = 32;

// The threads that can vote without a block barrier: WARP_SIZE or 1. A vote gives a bit for each.
constexpr u32 VOTE_WIDTH = 1;
INLINE u32 warp_vote(bool vote) { return vote; }
INLINE void warp_barrier() {}

// The warps of a block, if a thread can read a value of another of its warp's, and else 0. The whole warp makes the call.
constexpr u32 READING_WARPS = 0;
INLINE float warp_read(float value, u32 /* lane */) { return value; }

// Whether the backend declares the step kind of this name.
constexpr bool PEER_WRITES = false;

// Whether the backend copies the halt word to `prefix::STOPPED`, which spares each launch a read of host memory.
constexpr bool COPIES_HALT = false;

// The accesses that a thread has in flight for each source: in copies of 16 and of 8 bytes, in sums of two sources,
// and in other reductions. Each is a power of two. BREADTH is the number of sources that a reduction reads at once.
constexpr u32 COPY_DEPTH = 4, NARROW_COPY_DEPTH = 1, ADD_DEPTH = 1, FOLD_DEPTH = 1, BREADTH = 1;

// Whether all element types share one reduction loop. That halves the code on a device where OUTLINE cannot be a real call.
constexpr bool COMPACT = false;

// The words of an image that the block keeps in its shared memory, which then takes under 48 KiB. A longer image is read
// where it lies.
constexpr u32 CACHED_WORDS = 1920;

// The polls between two looks at the host's status. Aim for a millisecond.
constexpr u32 POLLS_PER_INSPECTION = 2048;

// For a clock that advances in steps: the most by which the difference of two readings can exceed the time between them.
constexpr u64 CLOCK_STEP = 0;

// Waits until others can see this thread's stores. It is for a device whose stores can linger in a cache, or whose
// fence covers only its own thread's stores.
INLINE void flush_stores() {}

// Whether `flush_stores` is a release at system scope, so that a block has published its stores when it counts itself out.
constexpr bool FLUSH_RELEASES = false;

// Goes between two polls, and between the polls of a wait that is expected to be long.
INLINE void between_polls() {}
INLINE void doze() {}

// For a device that starts a kernel while the stream's last is still ending. Until the first returns, a kernel reads only
// what the host has written. `prepared` mixes the values that should be at hand by then, and has no other meaning.
// A block calls the second only when all that it still waits for is running.
INLINE void await_earlier_launches(u64 /* prepared */ = 0) {}
INLINE void admit_next_launch() {}

// Atomics whose result nobody waits for. The second counts from `last` back to 0.
INLINE void count(u64 address, u64 step) { fetch_add<u64>(address, step); }
INLINE void count_around(u64 address, u32 last) {
    if (fetch_add<u32>(address, 1) == last) fetch_add<u32>(address, ~last);
}

// Data with a hint for the cache. Data that is `streamed` will not be used again.
INLINE u64 cache_policy(bool /* streamed */) { return 0; }
INLINE Pair load_pair(u64 address, u64 /* policy */) { return load<Pair>(address); }
INLINE void store_pair(u64 address, Pair data, u64 /* policy */) { store<Pair>(address, data); }

// Starts to bring the 128 bytes around an address in the device's own memory into its cache.
INLINE void prefetch(u64 /* address */) {}

// Two words that each carry their own flag. Each is atomic; the pair need not be.
INLINE Pair poll_pair(u64 address) { return {poll<u64>(address), poll<u64>(address + 8)}; }
INLINE void push_pair(u64 address, Pair words) { push<u64>(address, words.low), push<u64>(address + 8, words.high); }

// A word of the image, for a compiler that is slow with a pointer that may lead to shared memory or to global.
INLINE u64 load_image(const u64* word) { return *word; }

// A word of the kernel's parameter, where each thread reads another.
INLINE u64 load_parameter(const u64* word) { return *word; }

INLINE u32 count_ones(u32 word) {
    u32 ones = 0;
    for (; word != 0; word &= word - 1) ones++;
    return ones;
}

// Whether `a` is below `b`, with -0 below +0. Neither is NaN.
template <typename Real>
INLINE bool is_below(Real a, Real b) { return a < b || (a == b && bit_cast<u32>(float(a)) >> 31 != 0); }

// These two give NaN if either side is.
template <typename Real>
INLINE Real greater_of(Real a, Real b) { return a != a ? a : b != b || is_below(a, b) ? b : a; }
template <typename Real>
INLINE Real lesser_of(Real a, Real b) { return a != a ? a : b != b || !is_below(a, b) ? b : a; }

template <typename Real>
INLINE Real divide(Real a, Real b) { return a / b; }

// Only the steps on rows need these two: a correctly rounded root, and a relaxed atomic on the block's shared memory.
template <typename Real>
INLINE Real square_root(Real a) { return __builtin_sqrtf(a); }
template <typename Word>
INLINE void count_shared(Word& word, Word step) { __atomic_fetch_add(&word, step, __ATOMIC_RELAXED); }

// Rounds to nearest even, to a float of BITS bits. Overflow gives the code TOP, and NaN every bit but the sign.
template <u32 BITS, u32 MANTISSA, u32 BIAS, u32 TOP>
OUTLINE u32 round_to_small_float(float a) {
    constexpr u32 DROPPED = 23 - MANTISSA, SIGN = 1 << (BITS - 1);
    if (a != a) return SIGN - 1;
    u32 word = bit_cast<u32>(a), magnitude = word & 0x7fffffff, code;
    if (magnitude < (128 - BIAS) << 23) {
        // Adding 2^23 rounds a subnormal's count of units, and leaves it in the low bits.
        code = bit_cast<u32>(bit_cast<float>(magnitude) * float(1 << (BIAS - 1 + MANTISSA)) + 0x1p23f) & 0x7fffff;
    } else {
        u32 rounded = magnitude + (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
        code = min((rounded >> DROPPED) - ((127 - BIAS) << MANTISSA), TOP);
    }
    return code | (word >> (32 - BITS) & SIGN);
}

INLINE float from_f16(u16 element) {
    u32 magnitude = u32(element & 0x7fff) << 13, sign = u32(element >> 15) << 31;
    u32 scaled = bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112f);
    return bit_cast<float>(sign | (magnitude >> 23 == 31 ? magnitude | 0x7f800000 : scaled));
}

// These two round to nearest even, and turn every NaN into 0x7fff.
INLINE u16 to_f16(float a) { return round_to_small_float<16, 10, 15, 0x7c00>(a); }
INLINE u16 to_bf16(float a) {
    u32 word = bit_cast<u32>(a);
    return a != a ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

}  // namespace defaults
using namespace defaults;

namespace defaults {

// Accesses under a predicate, for a compiler that would branch around them. They build on the platform's own forms of
// the above. The last puts 8 bytes, aligned to 4, where two LL packets have their data.
INLINE void load_pair_if(bool wanted, u64 address, u64 policy, Pair& data) { if (wanted) data = gpu::load_pair(address, policy); }
INLINE void poll_pair_if(bool wanted, u64 address, Pair& words) { if (wanted) words = gpu::poll_pair(address); }
INLINE void push_pair_if(bool wanted, u64 address, Pair words) { if (wanted) gpu::push_pair(address, words); }
INLINE void load_payload_if(bool wanted, u64 address, Pair& words) {
    if (wanted) words = {words.low >> 32 << 32 | load<u32>(address), words.high >> 32 << 32 | load<u32>(address + 4)};
}

// Two conversions at once, with the first in the low half.
INLINE u32 to_f16_pair(float a, float b) { return gpu::to_f16(a) | u32(gpu::to_f16(b)) << 16; }
INLINE u32 to_bf16_pair(float a, float b) { return gpu::to_bf16(a) | u32(gpu::to_bf16(b)) << 16; }

}  // namespace defaults
}  // namespace weftline::gpu
