// The kernel that runs a launch, with a work-group for each worker. It is built twice, and STEPS says with which steps on rows.
#include "copy_proxy.hpp"

#include <weftline/inference.hpp>

using namespace weftline;
namespace oneapi = sycl::ext::oneapi;

// The compiler warns that the attribute below overrides properties, but the property for it is lost on the way to SPIR-V.
#pragma clang diagnostic ignored "-Wignored-attributes"

extern "C" SYCL_EXTERNAL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::nd_range_kernel<1>))
[[sycl::reqd_sub_group_size(LANES)]] void run_plans(const u64* image, u32 words, u64 request_queue, u64 request) {
    auto item = gpu::work_item();
    Worker& worker = *oneapi::group_local_memory_for_overwrite<Worker>(item.get_group());
    gpu::fence_acquire();  // The host reuses the image's memory, so none of the image may come from a cache.
    // A global offset counts here, so that a driver for CPUs can start each work-group by itself.
    u32 block = u32(item.get_global_id(0)) / gpu::thread_count();
    run_image<STEPS>(worker, image, words, block, {}, CopyProxy{request_queue, request});
}
