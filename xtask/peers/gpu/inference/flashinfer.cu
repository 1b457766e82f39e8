// FlashInfer's fused all-reduce, from the header in its wheel. The ranks are the threads of one process.
#include <array>
#include <atomic>

#include "flashinfer.cuh"
#include "norm.cuh"

// FlashInfer fills the GPU with blocks that wait for other ranks, so it is told of one rank's share of the SMs only.
static std::atomic<int> visible_sms;

static cudaError_t attribute_of_share(int* value, cudaDeviceAttr attribute, int device) {
    if (attribute != cudaDevAttrMultiProcessorCount) return cudaDeviceGetAttribute(value, attribute, device);
    *value = visible_sms;
    return cudaSuccess;
}

#define cudaDeviceGetAttribute attribute_of_share
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#undef cudaDeviceGetAttribute

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;
constexpr auto PATTERN = fusion::AllReduceFusionPattern::kARResidualRMSNorm;

// The one-shot kernel takes a negative zero for an element that has not arrived.
__global__ void mark_as_empty(bf16* elements, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) elements[i] = -0.f;
}

// The table of pointers that the kernels expect: each rank's two-shot buffer, flags and one-shot buffers, and then this
// rank's counters.
void** workspace(const Player& player, const Case& c) {
    size_t one_shot = c.count() * player.ranks;
    bf16* arrivals = player.allocate<bf16>(3 * one_shot);
    mark_as_empty<<<1024, 256, 0, player.stream>>>(arrivals, 3 * one_shot);
    std::vector<void*> table;
    void* shared[] = {player.allocate<bf16>(2 * c.count()), player.allocate<int>(fusion::details::kBarrierFlagCount * player.ranks), arrivals};
    for (void* own : shared)
        for (void* theirs : gather(player.rank, own)) table.push_back(theirs);
    table.push_back(player.upload<int>({0, 0, 0, int(one_shot * sizeof(bf16)), 0}));
    return player.upload(table);
}

template <int RANKS>
constexpr auto launch_with_f32_sums = fusion::allreduce_fusion_kernel_launcher<PATTERN, bf16, RANKS, true>;

}  // namespace

void play_flashinfer(const Player& player, const Case& c, int sms) {
    if (player.ranks != 2 && player.ranks != 4 && player.ranks != 8) fail("FlashInfer's kernels are built for 2, 4 and 8 ranks");
    auto launch = player.ranks == 2 ? launch_with_f32_sums<2> : player.ranks == 4 ? launch_with_f32_sums<4> : launch_with_f32_sums<8>;
    visible_sms = sms;
    fusion::AllReduceFusionParams<bf16> call = {};
    call.nranks = player.ranks, call.rank = player.rank, call.size = c.count(), call.hidden_dim = c.width;
    call.workspace = workspace(player, c), call.stream = player.stream, call.pattern = PATTERN;
    NormBuffers buffers = norm_buffers(player, c);
    call.allreduce_in = buffers.input, call.residual_in = call.residual_out = buffers.residual, call.norm_out = buffers.output;
    call.rms_gamma = buffers.weight, call.rms_eps = EPSILON;
    for (bool is_one_shot : {true, false}) {
        call.use_oneshot = is_one_shot;
        // FlashInfer's two-shot form needs more tokens than ranks.
        if (!is_one_shot && c.tokens <= player.ranks) continue;
        for (bool is_dependent : {false, true}) {
            auto issue = [&] { CHECK(launch(call, is_dependent)); };
            std::string settings = std::string(is_one_shot ? "one-shot" : "two-shot") + (is_dependent ? ", dependent launch" : "");
            play_norm(player, c, buffers, settings, Graph(player.stream, 1, issue).blocks(), issue);
        }
    }
}
