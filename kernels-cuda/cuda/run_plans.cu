// The module for every GPU: all the kernels, with no multicast steps.
#include "entry.cuh"

#include <weftline/ll.hpp>
#include <weftline/one_shot.hpp>
#include <weftline/one_shot_norm.hpp>

extern "C" {

__global__ void __launch_bounds__(THREADS, 1) run_ll(const weftline::LlLaunch __grid_constant__ launch) {
    __shared__ weftline::LlWorker worker;
    weftline::run_ll(launch, worker, blockIdx.x);
}

__global__ void __launch_bounds__(THREADS, 1) run_one_shot(const weftline::OneShotLaunch __grid_constant__ launch) {
    __shared__ weftline::u64 counter;
    weftline::run_one_shot(launch, counter, blockIdx.x);
}

__global__ void __launch_bounds__(THREADS, 1) run_one_shot_norm(const weftline::NormLaunch __grid_constant__ launch) {
    __shared__ weftline::NormWorker worker;
    weftline::run_one_shot_norm(launch, worker, blockIdx.x);
}

// The host hands this out to launches whose images are long. Coming with the module, it is never allocated while a
// kernel waits.
__device__ __align__(128) weftline::u8 images[4 << 20];
}
