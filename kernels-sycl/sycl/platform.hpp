// The platform header for SYCL on Intel's GPUs. `weftline/platform.hpp` says what each function must do.
//
// Intel's compiler turns an atomic load or store into a read-modify-write, which neither PCIe nor a relayed Xe Link
// carries. So whatever another device or the host shares is reached by volatile accesses between system fences.
#pragma once
#include <sycl/sycl.hpp>

// Around a real call, Intel's compiler spills registers.
#define INLINE inline __attribute__((always_inline))
#define OUTLINE INLINE
#include <weftline/record.hpp>

#include "tuning.hpp"

// Intel's compiler gives SYCL's system-scope fence only the scope of one GPU, so data could trail its flag over Xe Link
// or PCIe. This intrinsic reaches further. The compiler drops it on GPUs with no such scope, so SYCL's fence stays beside it.
// The numbers are those of the vISA instruction LSC_FENCE.
enum Scope { SYSTEM_RELEASE = 5, SYSTEM_ACQUIRE = 6 };
enum CacheAction { EVICT = 1, INVALIDATE = 2 };
extern "C" SYCL_EXTERNAL void __builtin_IB_lsc_fence_global_untyped(Scope, CacheAction);

namespace weftline::gpu {

INLINE sycl::nd_item<1> work_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
INLINE u32 thread_index() { return work_item().get_local_id(0); }
INLINE u32 thread_count() { return work_item().get_local_range(0); }
INLINE void barrier() { sycl::group_barrier(work_item().get_group()); }

// A group's vote orders no access by itself.
INLINE bool barrier_any(bool vote) {
    barrier();
    return sycl::any_of_group(work_item().get_group(), vote);
}

template <typename T>
INLINE auto& at(u64 address) { return *reinterpret_cast<__attribute__((opencl_global)) T*>(address); }

// The compiler takes all that is read through a generic pointer to differ between work-items, and runs out of registers.
INLINE u64 load_image(const u64* word) {
    auto cached = sycl::address_space_cast<sycl::access::address_space::local_space, sycl::access::decorated::yes>(word).get_decorated();
    return cached != nullptr ? *cached : at<u64>(reinterpret_cast<u64>(word));
}

// A vector moves in one access, where a struct would take one for each field.
using Vector = u64 __attribute__((ext_vector_type(2)));
INLINE Pair pair_of(Vector words) { return {words.x, words.y}; }

template <typename T>
INLINE T load(u64 address) { return at<T>(address); }
template <typename T>
INLINE void store(u64 address, T value) { at<T>(address) = value; }
template <>
INLINE Pair load(u64 address) { return pair_of(at<Vector>(address)); }
template <>
INLINE void store(u64 address, Pair data) { at<Vector>(address) = Vector{data.low, data.high}; }

// A poll may be stale until the next `between_polls`, and a push may linger in a cache until the next `flush_stores`.
template <typename T>
INLINE T poll(u64 address) { return at<volatile T>(address); }
template <typename T>
INLINE void push(u64 address, T value) { at<volatile T>(address) = value; }
INLINE Pair poll_pair(u64 address) { return pair_of(poll<Vector>(address)); }
INLINE void push_pair(u64 address, Pair words) { push(address, Vector{words.low, words.high}); }

template <typename T>
INLINE T fetch_add(u64 address, T value) {
    constexpr auto GLOBAL = sycl::access::address_space::global_space;
    return sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device, GLOBAL>(at<T>(address)).fetch_add(value);
}

// Waits until the host and all other devices can see this work-item's stores.
INLINE void fence_release() {
    sycl::atomic_fence(sycl::memory_order::release, sycl::memory_scope::system);
    __builtin_IB_lsc_fence_global_untyped(SYSTEM_RELEASE, EVICT);
}

// A fence waits only for the stores of its own hardware thread, so every work-item takes one before a flag is raised.
INLINE void flush_stores() { fence_release(); }
// A failed launch then ends without the clock, which is coarse, and stops when the process exits.
constexpr bool FLUSH_RELEASES = true;

// Commits the writes that have reached this device, so that later loads see nothing older than the flag just read.
INLINE void fence_acquire() {
    __builtin_IB_lsc_fence_global_untyped(SYSTEM_ACQUIRE, INVALIDATE);
    sycl::atomic_fence(sycl::memory_order::acquire, sycl::memory_scope::system);
}

// Makes the next poll come from memory. This fence orders accesses only within one GPU.
INLINE void between_polls() { sycl::atomic_fence(sycl::memory_order::seq_cst, sycl::memory_scope::system); }

INLINE void fence_full() { fence_release(), between_polls(), fence_acquire(); }

template <typename T, typename Holds>
INLINE bool acquire_if(u64 address, Holds holds) {
    if (!holds(poll<T>(address))) return false;
    fence_acquire();
    return true;
}

// SPIR-V has no clock that every driver accepts, so a thread of the host advances one.
INLINE u64 now_ns(u64 arena) { return poll<u64>(load<u64>(arena + prefix::CLOCK)); }

// SPIR-V has no trap. A store to an address that is never mapped makes the driver report a lost device.
INLINE void trap() { push<u32>(16, 0); }

// A GPU rounds only the quotient of doubles correctly. Doubles have enough bits for rounding twice to do no harm.
template <typename Real>
INLINE Real divide(Real a, Real b) { return Real(double(a) / double(b)); }

INLINE float square_root(float a) { return float(sycl::sqrt(double(a))); }

INLINE void count_shared(u32& word, u32 step) {
    constexpr auto LOCAL = sycl::access::address_space::local_space;
    sycl::atomic_ref<u32, sycl::memory_order::relaxed, sycl::memory_scope::work_group, LOCAL>(word).fetch_add(step);
}

// SYCL's own bfloat16 calls a library that a driver does not have, so that type keeps the portable conversions.
INLINE float from_f16(u16 element) { return sycl::bit_cast<_Float16>(element); }
INLINE u16 to_f16(float a) { return a != a ? 0x7fff : sycl::bit_cast<u16>(_Float16(a)); }

}  // namespace weftline::gpu

#include <weftline/platform.hpp>
