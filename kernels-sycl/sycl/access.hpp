// How the kernel touches memory.
//
// Intel's compiler turns an atomic load or store into a read-modify-write, which neither PCIe nor a relayed Xe Link
// carries. So whatever another device or the host shares is reached by volatile accesses between system fences.
#pragma once
#include <sycl/sycl.hpp>

#define INLINE inline __attribute__((always_inline))
#define GLOBAL __attribute__((opencl_global))
#define LOCAL __attribute__((opencl_local))

#include "../../hal-core/include/image.h"

// What one work-item moves at a time.
using Block = u32 __attribute__((ext_vector_type(4)));
constexpr u32 BLOCK = sizeof(Block);

template <typename T>
INLINE GLOBAL T& at(u64 address) {
    return *reinterpret_cast<GLOBAL T*>(address);
}

// Reads a word that someone else writes. It may be stale until the next `refresh`.
template <typename T>
INLINE T peek(u64 address) {
    return at<volatile T>(address);
}

// Writes a word that someone else polls.
template <typename T>
INLINE void poke(u64 address, T value) {
    at<volatile T>(address) = value;
}

// A word that this tile alone updates, in its own memory.
template <typename T>
INLINE auto counter(u64 address) {
    using sycl::access::address_space;
    return sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device, address_space::global_space>(at<T>(address));
}

// Intel's compiler gives SYCL's system-scope fence only the scope of one GPU, so data could trail its flag over Xe Link
// or PCIe. Its own intrinsic reaches further. It drops that on GPUs with no such scope, so SYCL's fence stays beside it.
// The numbers are those of the vISA instruction LSC_FENCE.
enum Scope { SYSTEM_RELEASE = 5, SYSTEM_ACQUIRE = 6 };
enum CacheAction { EVICT = 1, INVALIDATE = 2 };
extern "C" SYCL_EXTERNAL void __builtin_IB_lsc_fence_global_untyped(Scope, CacheAction);

// Waits until the host and all other devices can see this work-item's stores.
INLINE void release() {
    sycl::atomic_fence(sycl::memory_order::release, sycl::memory_scope::system);
    __builtin_IB_lsc_fence_global_untyped(SYSTEM_RELEASE, EVICT);
}

// Commits the writes that have reached this device, so that later loads see nothing older than the flag just read.
INLINE void acquire() {
    __builtin_IB_lsc_fence_global_untyped(SYSTEM_ACQUIRE, INVALIDATE);
    sycl::atomic_fence(sycl::memory_order::acquire, sycl::memory_scope::system);
}

// Goes between two polls, so that the next comes from memory. It orders accesses only within this GPU.
INLINE void refresh() { sycl::atomic_fence(sycl::memory_order::seq_cst, sycl::memory_scope::system); }

// The first `size` bytes of a block at any address. Nothing beyond them is touched.
INLINE Block load(u64 address, u32 size) {
    if (size == BLOCK && address % BLOCK == 0) return at<Block>(address);
    if (size == BLOCK && address % 4 == 0)
        return Block{at<u32>(address), at<u32>(address + 4), at<u32>(address + 8), at<u32>(address + 12)};
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u32 i = size; i-- != 0;) {
        high = high << 8 | low >> 56;
        low = low << 8 | at<u8>(address + i);
    }
    return Block{u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

INLINE void store(u64 address, u32 size, Block data) {
    if (size == BLOCK && address % BLOCK == 0) {
        at<Block>(address) = data;
    } else if (size == BLOCK && address % 4 == 0) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) at<u32>(address + 4 * i) = data[i];
    } else {
        u64 low = data.x | u64(data.y) << 32, high = data.z | u64(data.w) << 32;
#pragma unroll 1
        for (u32 i = 0; i < size; i++) {
            at<u8>(address + i) = u8(low);
            low = low >> 8 | high << 56;
            high >>= 8;
        }
    }
}

// A block travels as four packets, each a word of data and the tag, because a link may tear anything wider.
INLINE void store_packets(u64 address, Block data, u32 tag) {
    poke(address, Block{data.x, tag, data.y, tag});
    poke(address + BLOCK, Block{data.z, tag, data.w, tag});
}

INLINE bool have_landed(u64 address, u32 tag) {
    Block front = peek<Block>(address), back = peek<Block>(address + BLOCK);
    return ((front.y ^ tag) | (front.w ^ tag) | (back.y ^ tag) | (back.w ^ tag)) == 0;
}

INLINE Block load_packets(u64 address) {
    Block front = peek<Block>(address), back = peek<Block>(address + BLOCK);
    return Block{front.x, front.z, back.x, back.z};
}
