// Times libraries that have NCCL's interface, in turns and on the same buffers, with all ranks on one GPU.
// It prints a line of JSON for each library and case.
//
// usage: harness RANKS [processes] [hosts] [windows] [eager] NAME=PATH[,LEAST_BLOCKS,MOST_BLOCKS]... OP:TYPE:BYTES...
//
// With `hosts`, NCCL takes each process for a host of its own, and so uses its network.
#include <chrono>
#include <deque>

#include "cases.cuh"
#include "graph.cuh"
#include "ranks.cuh"

// The most time for one set-up or case, after which a library counts as hung.
constexpr int PATIENCE_S = 60;
// What the host gets for queueing graphs before they start, so that it is not the host that is timed.
constexpr long long HEAD_START_NS = 5000000;

__global__ void hold_back(long long nanoseconds) {
    auto now = [] {
        long long time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    for (long long end = now() + nanoseconds; now() < end;) {}
}

struct Entrant {
    std::string name;
    Library nccl;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
};

struct Options {
    int ranks = 0;
    bool processes = false, hosts = false, windows = false, eager = false;
    std::vector<Entrant> entrants;
    std::vector<Case> cases;
} options;

double median(std::vector<double> times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

class Player {
    int rank;
    cudaStream_t stream;
    cudaEvent_t start, end;
    Buffers buffers;
    AllBuffers everyones;
    unsigned long long* wrong;
    std::vector<ncclComm_t> communicators;

    void report(const char* op, const Case& c, const std::string& name, double time_us, int blocks, double errors) {
        if (rank != 0) return;
        std::printf(R"({"op":"%s","type":"%s","bytes":%zu,"entrant":"%s","time_us":%.3f,"blocks":%d,"wrong":%.0f})" "\n", op,
                    c.is_bf16 ? "bf16" : "f32", c.bytes, name.c_str(), time_us, blocks, errors);
        std::fflush(stdout);
    }

    // Runs `work` twice, and times the second. The first lines the ranks up.
    double microseconds(const std::function<void()>& work) {
        if (!options.eager) hold_back<<<1, 1, 0, stream>>>(HEAD_START_NS);
        work();
        CHECK(cudaEventRecord(start, stream));
        work();
        CHECK(cudaEventRecord(end, stream));
        CHECK(cudaStreamSynchronize(stream));
        float milliseconds;
        CHECK(cudaEventElapsedTime(&milliseconds, start, end));
        return 1e3 * milliseconds;
    }

    void settle() {
        CHECK(cudaStreamSynchronize(stream));
        meet();
    }

    double errors(const Case& c) {
        unsigned long long found;
        CHECK(cudaMemsetAsync(wrong, 0, sizeof found, stream));
        count_wrong<<<1024, 256, 0, stream>>>(c, rank, buffers.output, wrong);
        CHECK(cudaMemcpyAsync(&found, wrong, sizeof found, cudaMemcpyDeviceToHost, stream));
        settle();
        return greatest(rank, found);
    }

    void time_floor(const Case& c, int calls, int rounds) {
        size_t vectors = c.bytes / 16;
        Graph graph(stream, calls, [&] { floor_kernel<<<(vectors + 255) / 256, 256, 0, stream>>>(everyones, c.ranks, vectors); });
        std::vector<double> times(rounds);
        for (double& time : times) time = microseconds([&] { graph.replay(stream); }) / calls;
        report(OP_NAMES[c.op], c, "floor", median(times), graph.blocks(), 0);
    }

   public:
    explicit Player(int rank) : rank(rank) {
        size_t longest = 2 << 20;
        for (const Case& c : options.cases) longest = std::max(longest, c.inputs() * c.element());
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        CHECK(cudaEventCreate(&start));
        CHECK(cudaEventCreate(&end));
        CHECK(cudaMalloc(&wrong, sizeof *wrong));
        for (char** buffer : {&buffers.input, &buffers.output}) {
            void** pointer = reinterpret_cast<void**>(buffer);
            CHECK(options.windows ? int(options.entrants[0].nccl.MemAlloc(pointer, longest)) : int(cudaMalloc(pointer, longest)));
        }
        std::copy_n(gather(rank, buffers).begin(), options.ranks, everyones.of);
        for (Entrant& entrant : options.entrants) {
            alarm(PATIENCE_S);
            meet();
            auto begun = std::chrono::steady_clock::now();
            ncclComm_t comm = connect(entrant.nccl, rank, entrant.config);
            std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - begun;
            report("set_up", {}, entrant.name, greatest(rank, elapsed.count()), 0, 0);
            communicators.push_back(comm);
            ncclWindow_t window;
            for (char* buffer : {buffers.input, buffers.output})
                if (options.windows) CHECK(entrant.nccl.CommWindowRegister(comm, buffer, longest, &window, NCCL_WIN_COLL_SYMMETRIC));
        }
    }

    void play(const Case& c) {
        alarm(PATIENCE_S);
        int calls = options.eager ? 1000 : c.inputs() * c.element() >= 4 << 20 ? 10 : 100, rounds = c.bytes > 16 << 20 ? 3 : 5;
        size_t entrants = options.entrants.size();
        auto call = [&](size_t entrant) { issue(options.entrants[entrant].nccl, c, buffers, rank, communicators[entrant], stream); };
        fill<<<1024, 256, 0, stream>>>(c, rank, buffers.input);
        // Capturing also makes NCCL connect, at a time when no rank's kernel is waiting for another's.
        std::deque<Graph> graphs;
        for (size_t entrant = 0; entrant < entrants; entrant++) {
            settle();
            graphs.emplace_back(stream, options.eager ? 1 : calls, [&] { call(entrant); });
        }
        std::vector<std::vector<double>> times(entrants);
        std::vector<double> mistakes(entrants);
        for (int round = 0; round < rounds; round++) {
            for (size_t entrant = 0; entrant < entrants; entrant++) {
                auto work = [&] {
                    if (!options.eager) return graphs[entrant].replay(stream);
                    for (int i = 0; i < calls; i++) call(entrant);
                };
                CHECK(cudaMemsetAsync(buffers.output, 0xff, c.outputs(rank) * c.element(), stream));
                settle();
                times[entrant].push_back(greatest(rank, microseconds(work)) / calls);
                mistakes[entrant] += errors(c);
            }
        }
        for (size_t entrant = 0; entrant < entrants; entrant++)
            report(OP_NAMES[c.op], c, options.entrants[entrant].name, median(times[entrant]), graphs[entrant].blocks(), mistakes[entrant]);
        if (rank == 0 && c.op == ALL_REDUCE && !c.is_bf16 && !options.processes && !options.eager) time_floor(c, calls, rounds);
        meet();
    }
};

void parse(const std::string& word) {
    char name[128], text[4096];
    int least, most;
    size_t bytes;
    if (word == "processes") options.processes = true;
    else if (word == "hosts") options.hosts = true;
    else if (word == "windows") options.windows = true;
    else if (word == "eager") options.eager = true;
    else if (int fields = std::sscanf(word.c_str(), "%127[^=]=%4095[^,],%d,%d", name, text, &least, &most); fields == 2 || fields == 4) {
        Entrant& entrant = options.entrants.emplace_back(Entrant{name, {open_library(text)}});
        if (fields == 4) entrant.config.minCTAs = least, entrant.config.maxCTAs = most;
    } else if (std::sscanf(word.c_str(), "%127[^:]:%4095[^:]:%zu", name, text, &bytes) == 3) {
        Op op = Op(std::find(OP_NAMES, OP_NAMES + OPS, std::string(name)) - OP_NAMES);
        std::string type = text;
        if (op == OPS || (type != "f32" && type != "bf16") || bytes == 0 || bytes % (16 * options.ranks) != 0) fail(word + " is not a case");
        Case c = {op, type == "bf16", bytes, options.ranks};
        if (op == UNEVEN && c.share(0, 0) == 0) fail(word + " is too short to be shared out");
        options.cases.push_back(c);
    } else fail(word + " is neither a mode, a library nor a case");
}

void run_rank(int rank) {
    if (options.processes && options.hosts) setenv("NCCL_HOSTID", ("host" + std::to_string(rank)).c_str(), 1);
    Player player(rank);
    for (const Case& c : options.cases) player.play(c);
    meet();
}

int main(int argc, char** argv) {
    options.ranks = argc > 1 ? std::atoi(argv[1]) : 0;
    if (options.ranks < 2 || options.ranks > MAX_RANKS) fail("the first argument must be a number of ranks, from 2 to 8");
    for (int i = 2; i < argc; i++) parse(argv[i]);
    if (options.entrants.empty()) fail("no library was named");
    bool sums_windows = options.windows && !options.processes;
    for (const Case& c : options.cases) sums_windows &= c.op == ALL_REDUCE;
    for (const Entrant& entrant : options.entrants) {
        if (!entrant.nccl.AllReduce) fail(entrant.name + " does not have NCCL's interface");
        // The first library also allocates the windows.
        if (!entrant.nccl.MemAlloc && (!sums_windows || &entrant == &options.entrants[0]))
            fail(entrant.name + " only sums the windows of threads, and cannot be the first library");
    }
    run_ranks(options.ranks, options.processes, run_rank);
}
