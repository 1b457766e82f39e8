// Times one peer of the inference operations in bf16, with all ranks on one GPU. It prints a line of JSON for each time.
//
// usage: inference-harness PEER NAME RANKS BLOCKS [processes] WIDTH:TOKENS:CALLS:REPLAYS...
//
// NAME is what the lines call the peer, and BLOCKS is the most that a rank may have in a kernel that waits for others.
// It opens `nccl.so` and `nccl_ep.so` in the current folder.
#include <map>

#include "flashinfer.cuh"
#include "floor.cuh"
#include "nccl_ep.cuh"
#include "nccl_norm.cuh"
#include "nccl_sends.cuh"

// Times one case.
using Play = std::function<void(const Case&)>;

const Library& nccl() {
    static Library library = {open_library("./nccl.so")};
    return library;
}

ncclComm_t communicator(const Player& player, int blocks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 1, config.maxCTAs = blocks;
    return connect(nccl(), player.rank, config);
}

// NCCL is sometimes faster with half of the blocks, so both numbers are tried.
template <auto play>
Play with_nccl(const Player& player, int blocks) {
    std::map<int, ncclComm_t> communicators;
    for (int most : {blocks, (blocks + 1) / 2}) communicators[most] = communicator(player, most);
    return [&player, communicators](const Case& c) {
        for (auto [most, comm] : communicators) play(player, c, nccl(), comm, "at most " + std::to_string(most) + " blocks");
    };
}

template <ncclEpAlgorithm_t mode>
Play with_expert_library(const Player& player, int blocks) {
    ncclComm_t comm = communicator(player, blocks);
    // It is opened after NCCL, which it asks for by name.
    ExpertLibrary library = {open_library("./nccl_ep.so")};
    return [=, &player](const Case& c) { play_nccl_ep(player, c, library, comm, mode, blocks); };
}

Play with_flashinfer(const Player& player, int blocks) {
    return [&player, blocks](const Case& c) { play_flashinfer(player, c, blocks); };
}

Play with_floor(const Player& player, int) {
    return [&player](const Case& c) { play_floor(player, c); };
}

struct Peer {
    Play (*set_up)(const Player&, int blocks);
    // Whether a rank uses the others' pointers as they are.
    bool needs_threads;
};

const std::map<std::string, Peer> PEERS = {
    {"nccl_norm", {with_nccl<play_nccl_norm>, false}},
    {"flashinfer", {with_flashinfer, true}},
    {"nccl_sends", {with_nccl<play_nccl_sends>, false}},
    {"ep_low_latency", {with_expert_library<NCCL_EP_ALGO_LOW_LATENCY>, false}},
    {"ep_high_throughput", {with_expert_library<NCCL_EP_ALGO_HIGH_THROUGHPUT>, false}},
    {"floor", {with_floor, true}},
};

Case parse(const std::string& word) {
    Case c;
    int end = 0;
    std::sscanf(word.c_str(), "%d:%d:%d:%d%n", &c.width, &c.tokens, &c.calls, &c.replays, &end);
    if (end == 0 || end != word.size() || std::min({c.width, c.tokens, c.calls, c.replays}) < 1) fail(word + " is not a case");
    return c;
}

int main(int argc, char** argv) {
    if (argc < 6) fail("usage: inference-harness PEER NAME RANKS BLOCKS [processes] WIDTH:TOKENS:CALLS:REPLAYS...");
    if (!PEERS.count(argv[1])) fail(std::string(argv[1]) + " is not a peer");
    Peer peer = PEERS.at(argv[1]);
    int ranks = std::atoi(argv[3]), blocks = std::atoi(argv[4]);
    if (ranks < 2 || ranks > MAX_RANKS || blocks < 1) fail("there must be 2 to 8 ranks, with at least one block each");
    bool as_processes = argv[5] == std::string("processes");
    if (as_processes && peer.needs_threads) fail(std::string(argv[1]) + " needs its ranks to be threads");
    std::vector<Case> cases;
    for (int i = 5 + as_processes; i < argc; i++) cases.push_back(parse(argv[i]));
    run_ranks(ranks, as_processes, [&](int rank) {
        Player player(rank, ranks, argv[2]);
        Play play = peer.set_up(player, blocks);
        for (const Case& c : cases) play(c);
        meet();
    });
}
