// The interpreter's entry points, which both modules have.
#pragma once
#include <platform.cuh>
#include <weftline/direct.hpp>
#include <weftline/inference.hpp>
#if HAS_MULTICAST
#include "multicast.cuh"
#endif

INLINE const weftline::u64* image_of(const weftline::ImageLaunch& launch) {
    if (launch.spilled == 0) return launch.image;
    // The stream may have copied a spilled image to where it lies.
    weftline::gpu::await_earlier_launches();
    return reinterpret_cast<const weftline::u64*>(launch.spilled);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_plans(const weftline::ImageLaunch __grid_constant__ launch) {
    using namespace weftline;
    __shared__ DirectWorker direct;
    __shared__ Worker worker;
    Handover first = run_direct(launch.direct, direct, blockIdx.x);
    if (first.progress != Progress::ENDED) run_image(worker, image_of(launch), launch.words, blockIdx.x, first);
}

// The interpreter with the steps on rows. Being apart, it costs other launches no registers.
extern "C" __global__ void __launch_bounds__(THREADS, 1) run_rows(const weftline::ImageLaunch __grid_constant__ launch) {
    __shared__ weftline::Worker worker;
    weftline::run_image<weftline::RowSteps>(worker, image_of(launch), launch.words, blockIdx.x);
}
