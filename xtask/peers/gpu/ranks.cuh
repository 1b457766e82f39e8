// Starts the ranks, as threads or as processes, and lets them meet.
#pragma once
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <thread>
#include <vector>

#include "library.cuh"

constexpr int MAX_RANKS = 8;

// What the ranks share, whether they are threads or processes.
struct Meeting {
    int ranks;
    pthread_barrier_t barrier;
    alignas(16) char values[MAX_RANKS][sizeof(ncclUniqueId)];
};
inline Meeting* meeting;

inline void meet() { pthread_barrier_wait(&meeting->barrier); }

// Every rank's value, in the order of the ranks.
template <typename T>
std::vector<T> gather(int rank, const T& own) {
    static_assert(sizeof(T) <= sizeof meeting->values[0]);
    new (meeting->values[rank]) T(own);
    meet();
    std::vector<T> all;
    for (int other = 0; other < meeting->ranks; other++) all.push_back(*reinterpret_cast<T*>(meeting->values[other]));
    meet();
    return all;
}

inline double greatest(int rank, double own) {
    std::vector<double> all = gather(rank, own);
    return *std::max_element(all.begin(), all.end());
}

inline ncclComm_t connect(const Library& nccl, int rank, ncclConfig_t config) {
    ncclUniqueId id = {};
    if (rank == 0) CHECK(nccl.GetUniqueId(&id));
    ncclComm_t comm;
    CHECK(nccl.CommInitRankConfig(&comm, meeting->ranks, gather(rank, id)[0], rank, &config));
    return comm;
}

// Calls `run` for each rank, and then ends the program. Tearing down is not measured, and all work has ended by then.
[[noreturn]] inline void run_ranks(int ranks, bool as_processes, const std::function<void(int)>& run) {
    meeting = static_cast<Meeting*>(mmap(nullptr, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    if (meeting == MAP_FAILED) fail("there is no shared memory");
    meeting->ranks = ranks;
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    CHECK(pthread_barrier_init(&meeting->barrier, &attributes, ranks));

    std::vector<std::thread> threads;
    for (int rank = 0; rank < ranks; rank++) {
        if (!as_processes) {
            threads.emplace_back(run, rank);
        } else if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run(rank);
            std::_Exit(0);
        }
    }
    for (std::thread& thread : threads) thread.join();
    for (int rank = 0, status = 0; as_processes && rank < ranks; rank++)
        if (wait(&status) < 0 || status != 0) fail("a rank has failed");
    std::_Exit(0);
}
