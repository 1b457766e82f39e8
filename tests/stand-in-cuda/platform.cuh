// `kernels-cuda/cuda/platform.cuh` for the CPU, with the same tuning. Its accesses have the orders that the real ones name,
// but a CPU is stricter than that: `tests/weak-memory` is what finds a missing fence.
#pragma once
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "access.h"
#include "block.h"
#include "driver.h"

#define INLINE inline
#define OUTLINE static __attribute__((noinline))
#define __device__
#define __global__
#define __align__(size) __attribute__((aligned(size)))
#define __shared__ static thread_local
#define __grid_constant__ &
#define __launch_bounds__(...)
#include <weftline/record.hpp>

#include "tuning.cuh"

namespace weftline::gpu {

// A GPU faults on an access that is not aligned to its size, or that it has no right to.
template <typename T>
T& checked(u64 address, Use use) {
    void* place = check_access(address, sizeof(T), use);
    if (address % sizeof(T) != 0) {
        std::fprintf(stderr, "stand-in GPU: a %zu-byte access at %#llx is misaligned\n", sizeof(T), address);
        std::abort();
    }
    return *static_cast<T*>(place);
}

template <typename T>
T load(u64 address) { return checked<T>(address, Use::Load); }
template <typename T>
void store(u64 address, T value) { checked<T>(address, Use::Store) = value; }
template <typename T>
T poll(u64 address) { return std::atomic_ref(checked<T>(address, Use::Load)).load(std::memory_order_relaxed); }
template <typename T>
void push(u64 address, T value) { std::atomic_ref(checked<T>(address, Use::Push)).store(value, std::memory_order_relaxed); }
template <typename T, typename Holds>
bool acquire_if(u64 address, Holds holds) { return holds(std::atomic_ref(checked<T>(address, Use::Load)).load(std::memory_order_acquire)); }
template <typename T>
T fetch_add(u64 address, T value) { return std::atomic_ref(checked<T>(address, Use::Push)).fetch_add(value, std::memory_order_relaxed); }

inline Pair poll_pair(u64 address) { return checked<Pair>(address, Use::Load), Pair{poll<u64>(address), poll<u64>(address + 8)}; }
inline void push_pair(u64 address, Pair words) { checked<Pair>(address, Use::Load), push(address, words.low), push(address + 8, words.high); }

inline void fence_release() { std::atomic_thread_fence(std::memory_order_acq_rel); }
inline void fence_full() { std::atomic_thread_fence(std::memory_order_seq_cst); }

inline u32 thread_index() { return threadIdx.x; }
inline void barrier() { block_barrier(false); }
inline bool barrier_any(bool vote) { return block_barrier(vote).yes != 0; }
inline u32 warp_vote(bool vote) { return ::warp_barrier(vote); }
inline void warp_barrier() { ::warp_barrier(false); }

inline float warp_read(float value, u32 lane) {
    __shared__ float values[THREADS];
    values[thread_index()] = value;
    warp_barrier();
    value = values[thread_index() / WARP_SIZE * WARP_SIZE + lane];
    warp_barrier();
    return value;
}

// Each poll gives way to all other threads, so few of them fill a millisecond.
constexpr u32 POLLS_PER_INSPECTION = 32;
inline void between_polls() { heed_faults(), yield_thread(); }
inline void trap() { ::trap(); }
inline u64 now_ns(u64) { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace weftline::gpu
