// Launches. The module is the kernels' source, compiled for the CPU; the code that is loaded only says
// what it is for and what it holds.
#include <elf.h>

#include <condition_variable>
#include <latch>
#include <semaphore>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

// One build serves for both modules, and a multicast step from the wrong one ends the process.
#define HAS_MULTICAST 1
#include "run_plans.cu"

namespace {

// Copies a kernel's parameter, and gives what each thread runs.
using Kernel = Task (*)(const void* parameter);

template <typename Parameter, void (*KERNEL)(const Parameter&)>
Task bind(const void* parameter) {
    return [copy = *static_cast<const Parameter*>(parameter)] { KERNEL(copy); };
}

struct Function {
    const struct Module* module;
    Kernel kernel;
};

struct Module {
    Context* context;
    Multimem multimem;
    bool has_fast_paths, awaits_earlier_launches;
    Function interpreter{this, bind<weftline::ImageLaunch, run_plans>}, ll{this, bind<weftline::LlLaunch, run_ll>};
    Function one_shot{this, bind<weftline::OneShotLaunch, run_one_shot>}, rows{this, bind<weftline::ImageLaunch, run_rows>};
    Function one_shot_norm{this, bind<weftline::NormLaunch, run_one_shot_norm>};
};

// Threads that keep their fibers from one block to the next. As on a GPU, a block waits until one is free.
// The thread that was last busy is taken first, so that few of them ever have fibers.
class Scheduler {
   public:
    static Scheduler& get() {
        static Scheduler* scheduler = new Scheduler;
        return *scheduler;
    }

    void start(Task block, std::shared_ptr<std::latch> unfinished) {
        std::unique_lock lock(mutex);
        if (idle.empty() && threads < RESIDENT_BLOCKS * machine().gpus) add_thread();
        freed.wait(lock, [&] { return !idle.empty(); });
        Slot* slot = idle.back();
        idle.pop_back();
        slot->block = std::move(block);
        slot->unfinished = std::move(unfinished);
        slot->taken.notify_one();
    }

   private:
    // More than the multiprocessors that the device reports, as a real GPU has far more than a group needs.
    static constexpr int RESIDENT_BLOCKS = 64;

    struct Slot {
        std::condition_variable taken;
        Task block;
        std::shared_ptr<std::latch> unfinished;
    };

    // With one GPU the threads are all there from the start, so that tests can count the process's threads.
    Scheduler() {
        while (machine().gpus == 1 && threads < RESIDENT_BLOCKS) add_thread();
    }

    void add_thread() {
        threads++;
        std::thread(&Scheduler::serve, this, idle.emplace_back(new Slot)).detach();
    }

    void serve(Slot* slot) {
        for (std::unique_lock lock(mutex);;) {
            slot->taken.wait(lock, [&] { return bool(slot->block); });
            lock.unlock();
            std::exchange(slot->block, nullptr)();
            lock.lock();
            idle.push_back(slot);
            freed.notify_one();
            slot->unfinished->count_down();
        }
    }

    std::mutex mutex;
    std::condition_variable freed;
    std::vector<Slot*> idle;
    int threads = 0;
};

}  // namespace

struct LaunchAttribute {
    enum { MAY_START_EARLY = 6, SYNC_DOMAIN = 10 };
    int kind, padding, value, rest[15];
};

struct Launch {
    unsigned grid[3], block[3], shared;
    Stream* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
};

std::mutex launch_mutex;

API cuModuleLoadData(Module** module, const char* image) {
    MAY_FAIL();
    REQUIRE(current(), INVALID_CONTEXT);
    int own = 10 * machine().major;
    if (std::memcmp(image, ELFMAG, SELFMAG) == 0) {
        // Machine code runs only on its own generation. Its architecture is in the flags, whose layout changed with ABI 8.
        auto& elf = *reinterpret_cast<const Elf64_Ehdr*>(image);
        int built_for = elf.e_flags >> (elf.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
        REQUIRE(built_for == own && !has_trouble("machine_code_is_refused"), NO_BINARY_FOR_GPU);
        bool is_plain = std::string_view(image, elf.e_shoff).find("run_ll") != std::string_view::npos;
        return *module = new Module{current(), is_plain ? Multimem::Not : Multimem::ByInstruction, is_plain, own >= 90}, SUCCESS;
    }
    // The one other image that is not PTX is the tests' build with loops for the multicast instructions.
    const char* target = std::strstr(image, ".target sm_");
    REQUIRE((target ? std::atoi(target + 11) : 90) <= own, NO_BINARY_FOR_GPU);
    REQUIRE(!target || !has_trouble("ptx_is_refused"), NO_BINARY_FOR_GPU);
    Multimem multimem = !target ? Multimem::ByLoop : std::strstr(image, "multimem.") ? Multimem::ByInstruction : Multimem::Not;
    bool awaits = !target || std::strstr(image, "\tgriddepcontrol.wait;");
    return *module = new Module{current(), multimem, std::strstr(image, ".entry run_ll") != nullptr, awaits}, SUCCESS;
}

API cuModuleUnload(Module* module) { return delete module, injected(__func__); }

API cuModuleGetFunction(const Function** function, const Module* module, const char* name) {
    MAY_FAIL();
    if (name == std::string_view("run_plans")) *function = &module->interpreter;
    else if (name == std::string_view("run_ll") && module->has_fast_paths) *function = &module->ll;
    else if (name == std::string_view("run_one_shot") && module->has_fast_paths) *function = &module->one_shot;
    else if (name == std::string_view("run_one_shot_norm") && module->has_fast_paths) *function = &module->one_shot_norm;
    else if (name == std::string_view("run_rows")) *function = &module->rows;
    else return NOT_FOUND;
    return SUCCESS;
}

API cuLaunchKernelEx(const Launch* launch, const Function* function, void** parameters, void**) {
    MAY_FAIL();
    Context* context = current();
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(function->module->context == context, INVALID_HANDLE);
    unsigned blocks = launch->grid[0], threads = launch->block[0];
    REQUIRE(blocks != 0 && threads == THREADS, INVALID_VALUE);
    for (const LaunchAttribute& attribute : std::span(launch->attributes, launch->attribute_count)) {
        if (attribute.kind == LaunchAttribute::SYNC_DOMAIN) {
            REQUIRE(attribute.value == 0 || attribute.value == 1, INVALID_VALUE);
            if (attribute.value == 1) note_use("remote_domain");
        } else {
            // Starting early is wrong for a kernel that does not wait by itself.
            REQUIRE(attribute.kind == LaunchAttribute::MAY_START_EARLY && function->module->awaits_earlier_launches, INVALID_VALUE);
            note_use("early_start");
        }
    }
    unsigned green = green_multiprocessors(launch->stream);
    std::lock_guard lock(launch_mutex);
    return enqueue(launch->stream, [=, multimem = function->module->multimem, body = function->kernel(parameters[0])] {
        static std::atomic<uint32_t> launches;
        if (launches == 0 && has_trouble("first_kernel_starts_late")) std::this_thread::sleep_for(std::chrono::seconds(2));
        bool reversed = launches++ % 3 == 0;
        auto unfinished = std::make_shared<std::latch>(blocks);
        std::counting_semaphore<> room(green != 0 ? green : blocks);
        for (unsigned block = 0; block < blocks; block++) {
            room.acquire();
            auto run = [=, &body, &room] {
                begin_block(context, multimem);
                if (context->fault == 0) run_block(block, threads, reversed, body);
                end_block();
                room.release();
            };
            Scheduler::get().start(run, unfinished);
        }
        unfinished->wait();
    });
}
