// One rank's stream and memory, and the timing of its calls.
#pragma once
#include <cuda_bf16.h>

#include <chrono>

#include "../graph.cuh"
#include "../ranks.cuh"

using bf16 = __nv_bfloat16;

// What one thread loads or stores at once.
struct alignas(16) Vector {
    static constexpr int LENGTH = 8;
    bf16 of[LENGTH];
};

__device__ inline Vector load(const Vector* from) {
    uint4 bits = *reinterpret_cast<const uint4*>(from);
    return reinterpret_cast<Vector&>(bits);
}

__device__ inline void store(Vector* to, Vector vector) { *reinterpret_cast<uint4*>(to) = reinterpret_cast<uint4&>(vector); }

// A number below `limit` that depends on all the others.
__host__ __device__ inline int random_below(int limit, int stream, int rank, size_t index) {
    unsigned long long mixed = (((index << 8) + stream) * MAX_RANKS + rank + 1) * 0x9e3779b97f4a7c15ull;
    return ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull >> 32) % limit;
}

// Whether `found` is `expected`, give or take three roundings to bf16. It is not if it is no number.
__device__ inline bool is_close(bf16 found, float expected) { return fabsf(float(found) - expected) <= fabsf(expected) * 3 / 256; }

// Each rank has `tokens` rows of `width` elements. A graph has `calls` calls, and `replays` replays of it are timed.
struct Case {
    int width, tokens, calls, replays;

    __host__ __device__ size_t count() const { return size_t(width) * tokens; }
    __host__ __device__ int vectors() const { return width / Vector::LENGTH; }
};

struct Player {
    int rank, ranks;
    std::string entrant;
    cudaStream_t stream;
    // The checking kernels count here.
    unsigned long long* wrong;

    Player(int rank, int ranks, std::string entrant) : rank(rank), ranks(ranks), entrant(entrant) {
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        wrong = allocate<unsigned long long>(1);
    }

    // Memory full of zeros. It is never freed, since that would wait for other ranks' kernels.
    template <typename T>
    T* allocate(size_t count) const {
        T* memory;
        CHECK(cudaMalloc(&memory, count * sizeof(T)));
        CHECK(cudaMemsetAsync(memory, 0, count * sizeof(T), stream));
        return memory;
    }

    template <typename T>
    T* upload(const std::vector<T>& values) const {
        T* memory = allocate<T>(values.size());
        CHECK(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
        CHECK(cudaStreamSynchronize(stream));
        return memory;
    }

    // Sets all bits of an output, so that an element that is not written shows.
    template <typename T>
    void spoil(T* memory, size_t count) const {
        CHECK(cudaMemsetAsync(memory, 0xff, count * sizeof(T), stream));
    }

    void settle() const {
        CHECK(cudaGetLastError());
        CHECK(cudaStreamSynchronize(stream));
        meet();
    }

    // Runs a graph once, apart from all else that the ranks do.
    void run(const Graph& graph) const {
        settle();
        graph.replay(stream);
        settle();
    }

    // The slowest rank's time for a call, taken as `weftline bench -G REPLAYS -n CALLS -a 3` takes it.
    double microseconds(const Case& c, const Graph& graph) const {
        run(graph);
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < c.replays; i++) graph.replay(stream);
        CHECK(cudaStreamSynchronize(stream));
        std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
        return greatest(rank, elapsed.count()) / c.replays / c.calls;
    }

    // Prints a time, with the most wrong elements that any rank has counted since the last report.
    void report(const char* op, const Case& c, const std::string& settings, double time_us, int blocks) const {
        unsigned long long found;
        CHECK(cudaMemcpyAsync(&found, wrong, sizeof found, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaMemsetAsync(wrong, 0, sizeof found, stream));
        settle();
        double errors = greatest(rank, found);
        if (rank != 0) return;
        std::string name = settings.empty() ? entrant : entrant + "/" + settings;
        std::printf(R"({"op":"%s","width":%d,"bytes":%zu,"entrant":"%s","time_us":%.3f,"blocks":%d,"wrong":%.0f})" "\n", op, c.width,
                    c.count() * sizeof(bf16), name.c_str(), time_us, blocks, errors);
        std::fflush(stdout);
    }
};
