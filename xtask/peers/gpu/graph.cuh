// Calls captured in a graph.
#pragma once
#include <cuda.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "library.cuh"

class Graph {
    cudaGraph_t graph;
    cudaGraphExec_t executable;

   public:
    Graph(cudaStream_t stream, int calls, const std::function<void()>& call) {
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
        for (int i = 0; i < calls; i++) call();
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&executable, graph));
        CHECK(cudaGraphUpload(executable, stream));
    }
    Graph(const Graph&) = delete;
    ~Graph() {
        CHECK(cudaGraphExecDestroy(executable));
        CHECK(cudaGraphDestroy(graph));
    }

    void replay(cudaStream_t stream) const { CHECK(cudaGraphLaunch(executable, stream)); }

    // The blocks of its largest kernel. Only the driver can describe another library's kernels.
    int blocks() const {
        static auto describe = reinterpret_cast<decltype(&cuGraphKernelNodeGetParams)>(
            symbol(open_library("libcuda.so.1"), "cuGraphKernelNodeGetParams_v2"));
        size_t count = 0;
        CHECK(cudaGraphGetNodes(graph, nullptr, &count));
        std::vector<cudaGraphNode_t> nodes(count);
        CHECK(cudaGraphGetNodes(graph, nodes.data(), &count));
        unsigned most = 0;
        for (cudaGraphNode_t node : nodes) {
            cudaGraphNodeType type;
            CUDA_KERNEL_NODE_PARAMS kernel = {};
            CHECK(cudaGraphNodeGetType(node, &type));
            if (type == cudaGraphNodeTypeKernel) CHECK(describe(node, &kernel));
            most = std::max(most, kernel.gridDimX);
        }
        return most;
    }
};
