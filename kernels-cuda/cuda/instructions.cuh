// The PTX instructions that the kernels name. All that orders anything has system scope: peers are other
// GPUs, or the host. The stand-in driver in `tests` has a file of this name for the CPU.
#pragma once
#include "image.cuh"

// How the second-level cache treats an access. Data that only passes through is evicted first, so
// that it does not push out scratch, which is used again and again.
INLINE u64 cache_policy(bool passes_through) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return passes_through ? first : normal;
}

// Data, ordered by a flag. It is read once, so it stays out of the first-level cache.
INLINE Pair load_pair(u64 address, u64 policy) {
    Pair v;
    asm volatile("ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;"
                 : "=l"(v.low), "=l"(v.high)
                 : "l"(address), "l"(policy)
                 : "memory");
    return v;
}

INLINE void load_pair_if(bool wanted, u64 address, u64 policy, Pair& v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;}"
                 : "+l"(v.low), "+l"(v.high)
                 : "l"(address), "l"(policy), "r"(u32(wanted))
                 : "memory");
}

INLINE void store_pair(u64 address, Pair v, u64 policy) {
    asm volatile("st.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;" ::"l"(address), "l"(v.low), "l"(v.high), "l"(policy)
                 : "memory");
}

template <typename T>
INLINE T load_data(u64 address) {
    return __ldcg(reinterpret_cast<const T*>(address));
}

template <typename T>
INLINE void store_data(u64 address, T value) {
    __stcg(reinterpret_cast<T*>(address), value);
}

// A word of the kernel's parameter. The constant cache would serve a warp's different words one by one.
INLINE u64 load_parameter(const u64* word) {
    u64 v;
    asm volatile("ld.u64 %0, [%1];" : "=l"(v) : "l"(word));
    return v;
}

// Two words that each carry their own flag. Each is atomic; the pair is not.
INLINE Pair poll_pair(u64 address) {
    Pair v;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.low), "=l"(v.high) : "l"(address) : "memory");
    return v;
}

INLINE void push_pair(u64 address, Pair v) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(v.low), "l"(v.high) : "memory");
}

// The same under a predicate. The compiler would branch around them.
INLINE void poll_pair_if(bool wanted, u64 address, Pair& v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];}"
                 : "+l"(v.low), "+l"(v.high)
                 : "l"(address), "r"(u32(wanted))
                 : "memory");
}

// Puts 8 bytes, aligned to 4, where two packets have their data.
INLINE void load_payload_if(bool wanted, u64 address, Pair& v) {
    asm volatile(
        "{.reg .pred p; .reg .b32 a, b, c, d; setp.ne.u32 p, %3, 0; mov.b64 {a, b}, %0; mov.b64 {c, d}, %1;"
        " @p ld.global.cg.u32 a, [%2]; @p ld.global.cg.u32 c, [%2+4]; mov.b64 %0, {a, b}; mov.b64 %1, {c, d};}"
        : "+l"(v.low), "+l"(v.high)
        : "l"(address), "r"(u32(wanted))
        : "memory");
}

INLINE void push_pair_if(bool wanted, u64 address, Pair v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2};}" ::"l"(address), "l"(v.low),
                 "l"(v.high), "r"(u32(wanted))
                 : "memory");
}

INLINE u64 acquire64(u64 address) {
    u64 v;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(address) : "memory");
    return v;
}

INLINE u32 acquire32(u64 address) {
    u32 v;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(address) : "memory");
    return v;
}

INLINE u32 poll32(u64 address) {
    u32 v;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(address) : "memory");
    return v;
}

INLINE void push64(u64 address, u64 v) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(v) : "memory");
}

INLINE void push32(u64 address, u32 v) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(v) : "memory");
}

// Adds 1 to a counter that only this GPU uses. `atomicAdd` on a plain address would stall the thread, to find out
// whether that is shared memory.
INLINE u64 count_and_fetch(u64 address) {
    u64 v;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(v) : "l"(address) : "memory");
    return v;
}

INLINE void count_up(u64 address) { asm volatile("red.relaxed.gpu.global.add.u64 [%0], 1;" ::"l"(address) : "memory"); }

// The same for a counter that goes from `last` back to 0.
INLINE u32 draw(u64 address, u32 last) {
    u32 v;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(v) : "l"(address), "r"(last) : "memory");
    return v;
}

INLINE void count_around(u64 address, u32 last) { asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(address), "r"(last) : "memory"); }

INLINE void count_down(u64 address) { asm volatile("red.relaxed.gpu.global.add.u64 [%0], -1;" ::"l"(address) : "memory"); }

// After a block barrier, this also orders what the block's other threads did before that barrier.
INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same, and it also keeps a later load behind an earlier store.
INLINE void fence_fully() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Orders accesses to one memory through different addresses.
INLINE void fence_alias() { asm volatile("fence.proxy.alias;" ::: "memory"); }

// PTX for an older GPU holds the instruction as a comment, which the crate's `ptx_for` brings to life.
#if __CUDA_ARCH__ >= 900
#define FROM_SM_90(instruction) instruction
#else
#define FROM_SM_90(instruction) "// sm_90: " instruction
#endif

// From sm_90, a launch starts while the stream's last kernel is still ending. Until this returns, it may read only
// what the host has written.
INLINE void await_earlier_launches() { asm volatile(FROM_SM_90("griddepcontrol.wait;") ::: "memory"); }

// Once all blocks have said this, the stream's next kernel may take multiprocessors. So a block says it only
// when all that it still waits for is running.
INLINE void admit_next_launch() { asm volatile(FROM_SM_90("griddepcontrol.launch_dependents;") ::: "memory"); }

// A GPU's scheduler lets a block's other threads run without being asked.
INLINE void between_polls() {}

// Between the polls of a wait that is expected to be long.
INLINE void doze() { asm volatile("nanosleep.u32 20000;"); }

// Ends all work of the context, whose every later call then returns an error.
INLINE void raise_device_error() { asm volatile("trap;"); }

INLINE u64 now_ns() {
    u64 v;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(v));
    return v;
}

// These two yield NaN if either side is, and put -0 below +0.
INLINE float greater_of(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float lesser_of(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float from_half(u16 element) {
    float a;
    asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(element));
    return a;
}

// These two round to nearest even, and turn every NaN into 0x7fff.
INLINE u16 to_half(float a) {
    u16 element;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element) : "f"(a));
    return element;
}

INLINE u16 to_brain(float a) {
    u16 element;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(element) : "f"(a));
    return element;
}
