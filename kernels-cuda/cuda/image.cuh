// The launch image, and what all the sources build on.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__

#include "../../hal-core/include/image.h"

// THREADS and the sizes of parameters come from the compiler's command line, so that the host has the same.
// HAS_SWITCH comes from the module's source file, and is 1 if the module has the multicast steps.
constexpr u32 WARPS = THREADS / 32;

struct alignas(16) Pair {
    u64 low, high;
};
