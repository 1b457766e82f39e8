// The module for every GPU: all three kernels, with no multicast steps.
#include <cstddef>

#define HAS_SWITCH 0
#include "exchange.cuh"
#include "express.cuh"
#include "interpreter.cuh"

// The host hands this out to launches whose images are long. Coming with the module, it is never allocated while a
// kernel waits.
extern "C" {
__device__ __align__(128) u8 images[4 << 20];
}
