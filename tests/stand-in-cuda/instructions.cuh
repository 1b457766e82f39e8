// What `kernels-cuda/cuda/instructions.cuh` and CUDA's built-in functions do, on the CPU.
#pragma once
#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>  // Its own uses of `__noinline__` come before the macro below.

#include "access.h"
#include "block.h"
#include "driver.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ static __attribute__((noinline))
#define __shared__ static thread_local
#define __grid_constant__ &
#define __launch_bounds__(...)
#include "image.cuh"

using std::max;
using std::min;

// A GPU faults on an access that is not aligned to its size, or that it has no right to.
template <typename T>
inline T* aligned(u64 address, bool writes = false) {
    check_access(address, sizeof(T), writes);
    if (address % sizeof(T) != 0) {
        std::fprintf(stderr, "stand-in GPU: a %zu-byte access at %#llx is misaligned\n", sizeof(T), address);
        std::abort();
    }
    return reinterpret_cast<T*>(address);
}

template <typename T>
inline T load_data(u64 address) {
    return *aligned<T>(address);
}
template <typename T>
inline void store_data(u64 address, T value) {
    *aligned<T>(address, true) = value;
}
inline u64 cache_policy(bool) { return 0; }
inline Pair load_pair(u64 address, u64) { return load_data<Pair>(address); }
inline void load_pair_if(bool wanted, u64 address, u64, Pair& value) {
    if (wanted) value = load_data<Pair>(address);
}
inline u64 load_parameter(const u64* word) { return *word; }
inline void store_pair(u64 address, Pair value, u64) { store_data(address, value); }

inline u64 acquire64(u64 address) { return std::atomic_ref(*aligned<u64>(address)).load(std::memory_order_acquire); }
inline u32 acquire32(u64 address) { return std::atomic_ref(*aligned<u32>(address)).load(std::memory_order_acquire); }
inline u32 poll32(u64 address) { return acquire32(address); }
inline void push64(u64 address, u64 value) { std::atomic_ref(*aligned<u64>(address, true)).store(value, std::memory_order_release); }
inline void push32(u64 address, u32 value) { std::atomic_ref(*aligned<u32>(address, true)).store(value, std::memory_order_release); }
inline Pair poll_pair(u64 address) { return {acquire64(u64(aligned<Pair>(address))), acquire64(address + 8)}; }
inline void push_pair(u64 address, Pair value) {
    push64(u64(aligned<Pair>(address)), value.low);
    push64(address + 8, value.high);
}
inline void poll_pair_if(bool wanted, u64 address, Pair& value) {
    if (wanted) value = poll_pair(address);
}
inline void load_payload_if(bool wanted, u64 address, Pair& value) {
    if (wanted) value = {value.low >> 32 << 32 | load_data<u32>(address), value.high >> 32 << 32 | load_data<u32>(address + 4)};
}
inline void push_pair_if(bool wanted, u64 address, Pair value) {
    if (wanted) push_pair(address, value);
}
// Launches do not overlap here.
inline void await_earlier_launches() {}
inline void admit_next_launch() {}
inline void fence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void fence_fully() { fence_system(); }
inline void fence_alias() {}
inline void between_polls() { heed_faults(), yield_thread(); }
inline void doze() { between_polls(); }
inline void raise_device_error() { trap(); }
inline u64 now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

inline u64 count_and_fetch(u64 address) { return std::atomic_ref(*aligned<u64>(address, true)).fetch_add(1); }
inline void count_up(u64 address) { count_and_fetch(address); }
inline u32 draw(u64 address, u32 last) {
    std::atomic_ref counter(*aligned<u32>(address, true));
    u32 old = counter;
    while (!counter.compare_exchange_weak(old, old >= last ? 0 : old + 1)) {}
    return old;
}
inline void count_around(u64 address, u32 last) { draw(address, last); }
inline void count_down(u64 address) { std::atomic_ref(*aligned<u64>(address, true)).fetch_sub(1); }
inline u32 atomicCAS(u32* word, u32 expected, u32 value) {
    std::atomic_ref(*aligned<u32>(u64(word), true)).compare_exchange_strong(expected, value);
    return expected;
}

inline void __syncthreads() { block_barrier(false); }
inline bool __syncthreads_or(bool vote) { return block_barrier(vote).yes != 0; }
inline bool __syncthreads_and(bool vote) { return block_barrier(!vote).yes == 0; }
inline void __syncwarp() { warp_barrier(false); }
inline u32 __ballot_sync(u32, bool vote) { return warp_barrier(vote); }
inline u32 __shfl_sync(u32, u32 value, u32 from) {
    static thread_local u32 values[THREADS];
    values[threadIdx.x] = value;
    __syncwarp();
    value = values[threadIdx.x / 32 * 32 + from];
    return __syncwarp(), value;
}
inline u32 __ffs(u32 word) { return word == 0 ? 0 : std::countr_zero(word) + 1; }
inline u32 __popc(u32 word) { return std::popcount(word); }

inline float __uint_as_float(u32 word) { return std::bit_cast<float>(word); }
inline u32 __float_as_uint(float a) { return std::bit_cast<u32>(a); }
inline double __longlong_as_double(i64 word) { return std::bit_cast<double>(word); }
inline i64 __double_as_longlong(double a) { return std::bit_cast<i64>(a); }
inline u32 __float2uint_rn(float a) { return std::nearbyint(a); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }

inline bool is_below(float a, float b) { return a < b || (a == b && std::signbit(a)); }
inline float greater_of(float a, float b) { return a != a || b != b ? NAN : is_below(a, b) ? b : a; }
inline float lesser_of(float a, float b) { return a != a || b != b ? NAN : is_below(a, b) ? a : b; }
inline float from_half(u16 element) { return std::bit_cast<_Float16>(element); }
inline u16 to_half(float a) { return a != a ? 0x7fff : std::bit_cast<u16>(_Float16(a)); }
inline u16 to_brain(float a) {
    u32 word = __float_as_uint(a);
    return a != a ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
