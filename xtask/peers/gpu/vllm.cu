// vLLM's all-reduce kernels, behind as much of NCCL's interface as the harness needs for a sum of windows.
// The kernels come from FlashInfer's wheel. `STAGES` picks the one-stage or the two-stage one, so that both are tried
// at every size. The ranks are the threads of one process, which has one communicator.
#include <pthread.h>

#include <algorithm>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>
#include <map>
#include <mutex>

#include "library.cuh"

namespace {

constexpr int THREADS = 512;

// What the kernel needs to sum one buffer of each rank.
struct Window {
    vllm::RankData* inputs;
    vllm::RankSignals signals;
};

struct Communicator {
    int rank, ranks, blocks;
    std::map<const void*, Window> windows;
};

// Where the ranks tell each other of the window that they are registering.
pthread_barrier_t barrier;
vllm::RankData inputs;
vllm::RankSignals signals;

template <typename T, int RANKS>
void launch(const Communicator& own, const Window& window, void* output, size_t count, cudaStream_t stream) {
    int vectors = count * sizeof(T) / 16, blocks = std::min(own.blocks, (vectors + THREADS - 1) / THREADS);
    auto kernel = STAGES == 1 ? vllm::cross_device_reduce_1stage<T, RANKS> : vllm::cross_device_reduce_2stage<T, RANKS>;
    kernel<<<blocks, THREADS, 0, stream>>>(window.inputs, window.signals, window.signals.signals[own.rank], static_cast<T*>(output),
                                           own.rank, vectors);
    CHECK(cudaGetLastError());
}

template <typename T>
auto launcher(int ranks) {
    return ranks == 2 ? launch<T, 2> : ranks == 4 ? launch<T, 4> : launch<T, 8>;
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId, int rank, ncclConfig_t* config) {
    if (ranks != 2 && ranks != 4 && ranks != 8) fail("vLLM's kernels are built for 2, 4 and 8 ranks");
    static std::once_flag once;
    std::call_once(once, [&] { CHECK(pthread_barrier_init(&barrier, nullptr, ranks)); });
    int blocks = config->maxCTAs > 0 ? std::min(config->maxCTAs, int(vllm::kMaxBlocks)) : vllm::kMaxBlocks;
    *comm = reinterpret_cast<ncclComm_t>(new Communicator{rank, ranks, blocks});
    return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t*, int) {
    auto& own = *reinterpret_cast<Communicator*>(comm);
    // The flags are followed by room for a rank's part of the sum. The last rank's part may be a few vectors longer.
    CHECK(cudaMalloc(&signals.signals[own.rank], sizeof(vllm::Signal) + size / own.ranks + 16 * own.ranks));
    CHECK(cudaMemset(signals.signals[own.rank], 0, sizeof(vllm::Signal)));
    inputs.ptrs[own.rank] = buffer;
    pthread_barrier_wait(&barrier);
    Window& window = own.windows[buffer] = {nullptr, signals};
    CHECK(cudaMalloc(&window.inputs, sizeof inputs));
    CHECK(cudaMemcpy(window.inputs, &inputs, sizeof inputs, cudaMemcpyHostToDevice));
    CHECK(cudaDeviceSynchronize());
    pthread_barrier_wait(&barrier);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    auto& own = *reinterpret_cast<Communicator*>(comm);
    auto window = own.windows.find(input);
    if (window == own.windows.end() || op != ncclSum || (type != ncclFloat && type != ncclBfloat16)) return ncclInvalidArgument;
    (type == ncclFloat ? launcher<float>(own.ranks) : launcher<nv_bfloat16>(own.ranks))(own, window->second, output, count, stream);
    return ncclSuccess;
}
