// The platform header for CUDA. `weftline/platform.hpp` says what each function must do.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#include <weftline/record.hpp>

#include "tuning.cuh"

namespace weftline::gpu {

INLINE u32 thread_index() { return threadIdx.x; }
INLINE void barrier() { __syncthreads(); }
INLINE bool barrier_any(bool vote) { return __syncthreads_or(vote); }
INLINE u32 warp_vote(bool vote) { return __ballot_sync(~0u, vote); }
INLINE void warp_barrier() { __syncwarp(); }
INLINE float warp_read(float value, u32 lane) { return __shfl_sync(~0u, value, lane); }
INLINE u32 count_ones(u32 word) { return __popc(word); }

// Data that only passes through is evicted first from the second-level cache, so that it does not push out scratch.
INLINE u64 cache_policy(bool streamed) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return streamed ? first : normal;
}

// Data is read once, so it stays out of the first-level cache.
template <typename T>
INLINE T load(u64 address) { return __ldcg(reinterpret_cast<const T*>(address)); }
template <typename T>
INLINE void store(u64 address, T value) { __stcg(reinterpret_cast<T*>(address), value); }

INLINE Pair load_pair(u64 address, u64 policy) {
    Pair v;
    asm volatile("ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;" : "=l"(v.low), "=l"(v.high) : "l"(address), "l"(policy) : "memory");
    return v;
}

INLINE void store_pair(u64 address, Pair v, u64 policy) {
    asm volatile("st.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;" ::"l"(address), "l"(v.low), "l"(v.high), "l"(policy) : "memory");
}

INLINE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <>
INLINE Pair load(u64 address) { return load_pair(address, cache_policy(false)); }
template <>
INLINE void store(u64 address, Pair v) { store_pair(address, v, cache_policy(false)); }

// The constant cache would serve a warp's different words one by one.
INLINE u64 load_parameter(const u64* word) {
    u64 v;
    asm volatile("ld.u64 %0, [%1];" : "=l"(v) : "l"(word));
    return v;
}

template <typename T>
INLINE T poll(u64 address) {
    T v;
    if constexpr (sizeof(T) == 8) asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(address) : "memory");
    else asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(address) : "memory");
    return v;
}

template <typename T>
INLINE void push(u64 address, T v) {
    if constexpr (sizeof(T) == 8) asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(v) : "memory");
    else asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(v) : "memory");
}

template <typename T, typename Holds>
INLINE bool acquire_if(u64 address, Holds holds) {
    T v;
    if constexpr (sizeof(T) == 8) asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(address) : "memory");
    else asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(address) : "memory");
    return holds(v);
}

INLINE Pair poll_pair(u64 address) {
    Pair v;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.low), "=l"(v.high) : "l"(address) : "memory");
    return v;
}

INLINE void push_pair(u64 address, Pair v) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(v.low), "l"(v.high) : "memory");
}

// The compiler would branch around these.
INLINE void load_pair_if(bool wanted, u64 address, u64 policy, Pair& v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;}"
                 : "+l"(v.low), "+l"(v.high)
                 : "l"(address), "l"(policy), "r"(u32(wanted))
                 : "memory");
}

INLINE void poll_pair_if(bool wanted, u64 address, Pair& v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];}"
                 : "+l"(v.low), "+l"(v.high)
                 : "l"(address), "r"(u32(wanted))
                 : "memory");
}

INLINE void push_pair_if(bool wanted, u64 address, Pair v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2};}" ::"l"(address), "l"(v.low),
                 "l"(v.high), "r"(u32(wanted))
                 : "memory");
}

INLINE void load_payload_if(bool wanted, u64 address, Pair& v) {
    asm volatile(
        "{.reg .pred p; .reg .b32 a, b, c, d; setp.ne.u32 p, %3, 0; mov.b64 {a, b}, %0; mov.b64 {c, d}, %1;"
        " @p ld.global.cg.u32 a, [%2]; @p ld.global.cg.u32 c, [%2+4]; mov.b64 %0, {a, b}; mov.b64 %1, {c, d};}"
        : "+l"(v.low), "+l"(v.high)
        : "l"(address), "r"(u32(wanted))
        : "memory");
}

// `atomicAdd` on a plain address would stall the thread, to find out whether that is shared memory.
template <typename T>
INLINE T fetch_add(u64 address, T v) {
    if constexpr (sizeof(T) == 8) asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(v) : "l"(address) : "memory");
    else asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %0;" : "+r"(v) : "l"(address) : "memory");
    return v;
}

INLINE void count(u64 address, u64 step) { asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(step) : "memory"); }
INLINE void count_around(u64 address, u32 last) { asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(address), "r"(last) : "memory"); }

INLINE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
INLINE void fence_full() { asm volatile("fence.sc.sys;" ::: "memory"); }

// PTX for an older GPU holds the instruction as a comment, which the crate's `ptx_for` brings to life.
#if __CUDA_ARCH__ >= 900
#define FROM_SM_90(instruction) instruction
#else
#define FROM_SM_90(instruction) "// sm_90: " instruction
#endif
INLINE void await_earlier_launches(u64 prepared = 0) {
    // The assembler puts the wait before all arithmetic, unless something with an effect needs the result. This is harmless.
    asm volatile("{.reg .pred p; setp.eq.u64 p, %0, 0x5555555555555555; @p nanosleep.u32 0;}" ::"l"(prepared) : "memory");
    asm volatile(FROM_SM_90("griddepcontrol.wait;") ::: "memory");
}
INLINE void admit_next_launch() { asm volatile(FROM_SM_90("griddepcontrol.launch_dependents;") ::: "memory"); }

INLINE void doze() { asm volatile("nanosleep.u32 20000;"); }
INLINE void trap() { asm volatile("trap;"); }

INLINE u64 now_ns(u64) {
    u64 v;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(v));
    return v;
}

INLINE float greater_of(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float lesser_of(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float from_f16(u16 element) {
    float a;
    asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(element));
    return a;
}

INLINE u16 to_f16(float a) {
    u16 element;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element) : "f"(a));
    return element;
}

INLINE u16 to_bf16(float a) {
    u16 element;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(element) : "f"(a));
    return element;
}

INLINE u32 to_f16_pair(float a, float b) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
    return pair;
}

INLINE u32 to_bf16_pair(float a, float b) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
    return pair;
}

INLINE float square_root(float a) { return __fsqrt_rn(a); }
INLINE void count_shared(u32& word, u32 step) {
    asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(u32(__cvta_generic_to_shared(&word))), "r"(step) : "memory");
}

}  // namespace weftline::gpu

#include <weftline/platform.hpp>

// Doubles have no such instructions.
namespace weftline::gpu {
using defaults::greater_of;
using defaults::lesser_of;
}  // namespace weftline::gpu
