// Dispatch and combine by NCCL's expert library, in its layout that groups rows by expert.
#pragma once
#include <nccl_ep.h>

#include <deque>

#include "experts.cuh"

struct ExpertLibrary {
    void* handle;
#define FUNCTION(name) decltype(&ncclEp##name) name = reinterpret_cast<decltype(&ncclEp##name)>(symbol(handle, "ncclEp" #name))
    FUNCTION(CreateGroup);
    FUNCTION(InitHandle);
    FUNCTION(UpdateHandle);
    FUNCTION(Dispatch);
    FUNCTION(Combine);
#undef FUNCTION
};

// Keeps the descriptions of tensors where they are, since the library holds pointers to them.
class Tensors {
    std::deque<std::pair<ncclEpTensor_t, std::vector<size_t>>> all;

   public:
    ncclEpTensor_t* operator()(void* data, ncclDataType_t type, std::vector<size_t> shape) {
        auto& [tensor, sizes] = all.emplace_back(ncclEpTensor_t{sizeof(ncclEpTensor_t), NCCL_EP_TENSOR_MAGIC}, shape);
        tensor.ndim = sizes.size(), tensor.datatype = type, tensor.data = data, tensor.sizes = sizes.data();
        return &tensor;
    }
};

// One of the library's structures, with its defaults.
template <typename T>
T defaults() {
    return T{sizeof(T), NCCL_EP_MAGIC};
}

inline void play_nccl_ep(const Player& player, const Case& c, const ExpertLibrary& library, ncclComm_t comm, ncclEpAlgorithm_t mode, int sms) {
    // The low-latency mode takes turns between two buffers, and a graph must end where it began.
    if (c.calls % 2 != 0) fail("NCCL's expert library needs an even number of calls in a graph");
    Routing routing(player.ranks, c.tokens);
    bool is_low_latency = mode == NCCL_EP_ALGO_LOW_LATENCY;
    size_t tokens = c.tokens, width = c.width, experts = routing.local_experts(), rows_per_expert = tokens * player.ranks;
    size_t capacity = is_low_latency ? experts * rows_per_expert : (routing.most_rows() + 127) / 128 * 128;
    std::vector<int> starts = routing.packed_starts(player.rank);
    for (size_t local = 0; is_low_latency && local < experts; local++) starts[local] = local * rows_per_expert;
    ExpertBuffers buffers = expert_buffers(player, c, routing, starts, capacity);
    float* weights_of_rows = player.allocate<float>(capacity);
    player.settle();

    auto config = defaults<ncclEpGroupConfig_t>();
    config.version = NCCL_EP_API_VERSION, config.num_experts = EXPERTS, config.num_topk = TOP_K, config.max_num_sms = sms;
    config.max_dispatch_tokens_per_rank = tokens, config.max_token_bytes = width * sizeof(bf16);
    config.algorithm = mode, config.max_recv_tokens_per_rank = is_low_latency ? NCCL_EP_AUTO : capacity;
    ncclEpGroup_t group;
    ncclEpHandle_t handle;
    CHECK(library.CreateGroup(&group, comm, &config));
    CHECK(library.InitHandle(&handle, group, NCCL_EP_LAYOUT_EXPERT_MAJOR, nullptr, TOP_K, nullptr));

    Tensors tensor;
    auto sent = defaults<ncclEpDispatchInputs_t>();
    auto received = defaults<ncclEpDispatchOutputs_t>();
    auto layout = defaults<ncclEpLayoutInfo_t>();
    auto returned = defaults<ncclEpCombineInputs_t>();
    auto combined = defaults<ncclEpCombineOutputs_t>();
    ncclEpTensor_t* choices = tensor(buffers.choices, ncclInt32, {tokens, TOP_K});
    (is_low_latency ? combined.topk_weights : sent.topk_weights) = tensor(buffers.weights, ncclFloat, {tokens, TOP_K});
    if (!is_low_latency) received.topk_weights = tensor(weights_of_rows, ncclFloat, {capacity});
    sent.tokens = tensor(buffers.tokens, ncclBfloat16, {tokens, width});
    returned.tokens = received.tokens =
        tensor(buffers.rows, ncclBfloat16, is_low_latency ? std::vector{experts, rows_per_expert, width} : std::vector{capacity, width});
    layout.expert_counters = tensor(buffers.counts, ncclInt32, {experts});
    combined.tokens = tensor(buffers.output, ncclBfloat16, {tokens, width});

    // Every dispatch may have new choices, so the handle's update is part of it.
    auto dispatch = [&] {
        CHECK(library.UpdateHandle(handle, choices, nullptr, player.stream));
        CHECK(library.Dispatch(handle, &sent, &received, &layout, nullptr, player.stream));
    };
    auto combine = [&] { CHECK(library.Combine(handle, &returned, &combined, nullptr, player.stream)); };
    const char* settings = is_low_latency ? "low latency" : "high throughput";
    play_experts(player, c, routing, buffers, {dispatch, combine, sms, sms, settings, !is_low_latency});
}
