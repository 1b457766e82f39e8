// The sizes that suit NVIDIA's GPUs, and what the backend declares. The stand-in driver in `tests` shares them.
#pragma once

namespace weftline::gpu {

// THREADS comes from the compiler's command line, so that the host has the same.
INLINE constexpr u32 thread_count() { return THREADS; }
constexpr u32 WARP_SIZE = 32, VOTE_WIDTH = 32, READING_WARPS = THREADS / WARP_SIZE;
constexpr bool PEER_WRITES = true, COPIES_HALT = true;

// As deep as 128 registers for each thread allow.
constexpr u32 COPY_DEPTH = 8, NARROW_COPY_DEPTH = 4, ADD_DEPTH = 4, FOLD_DEPTH = 2, BREADTH = 4;

}  // namespace weftline::gpu
