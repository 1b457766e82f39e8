/* Memory, streams and graphs for tests that run on either backend. CUDA's driver is opened at run time. */
#include <dlfcn.h>

#include "check.h"

int on_gpu, device;
cudaStream_t stream;
static void* driver;

/* Calls a function of the driver with up to four words, of which those that are not given are 0. */
static int cuda(const char* name, size_t first, size_t second, size_t third, size_t fourth) {
    int (*function)(size_t, size_t, size_t, size_t) = dlsym(driver, name);
    if (!function) fail(__FILE__, __LINE__, name);
    return function(first, second, third, fourth);
}
#define WORDS(a, b, c, d, ...) (size_t)(a), (size_t)(b), (size_t)(c), (size_t)(d)
#define CUDA(name, ...) CHECK(cuda(#name, WORDS(__VA_ARGS__, 0, 0, 0, 0)) == 0)

void open_device(void) {
    void* context;
    if (!(on_gpu = !strcmp(getenv("WEFTLINE_BACKEND"), "cuda"))) return;
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CUDA(cuInit, 0), CUDA(cuDevicePrimaryCtxRetain, &context, device), CUDA(cuCtxSetCurrent, context);
    stream = new_stream();
}

cudaStream_t new_stream(void) {
    enum { NON_BLOCKING = 1 };
    cudaStream_t made = NULL;
    if (on_gpu) CUDA(cuStreamCreate, &made, NON_BLOCKING);
    return made;
}

cudaEvent_t new_event(void) {
    enum { NO_TIMING = 2 };
    cudaEvent_t made = NULL;
    if (on_gpu) CUDA(cuEventCreate, &made, NO_TIMING);
    return made;
}

static volatile int is_held;
static void stay(void* unused) {
    for ((void)unused; is_held;) usleep(1000);
}

int can_hold(void) { return on_gpu && dlsym(driver, "cuLaunchHostFunc"); }

void hold(int holds_back) {
    if ((is_held = holds_back)) CUDA(cuLaunchHostFunc, stream, stay);
}

int is_pending(cudaEvent_t event) { return cuda("cuEventQuery", (size_t)event, 0, 0, 0) != 0; }

void finish(cudaStream_t awaited) {
    if (on_gpu) CUDA(cuStreamSynchronize, awaited);
}

int* series(int count, int first) {
    void* numbers;
    OK(ncclMemAlloc(&numbers, count * sizeof(int)));
    fill(numbers, count, first);
    return numbers;
}

void copy_bytes(void* target, const void* source, size_t size, enum direction direction) {
    if (!on_gpu) memcpy(target, source, size);
    else if (direction == TO_HOST) finish(stream), CUDA(cuMemcpyDtoHAsync_v2, target, source, size, stream);
    else finish(stream), CUDA(cuMemcpyHtoDAsync_v2, target, source, size, stream);
    finish(stream);
}

void fill(int* numbers, int count, int first) {
    int* host = malloc(count * sizeof(int));
    EACH(i, count) host[i] = first + i;
    copy_bytes(numbers, host, count * sizeof(int), TO_DEVICE), free(host);
}

int holds(const int* numbers, int count, int first) {
    int *host = malloc(count * sizeof(int)), wrong = 0;
    copy_bytes(host, numbers, count * sizeof(int), TO_HOST);
    EACH(i, count) wrong += host[i] != first + i;
    free(host);
    return !wrong;
}

void begin_graph(void) {
    enum { THREAD_LOCAL = 1 };
    CUDA(cuStreamBeginCapture_v2, stream, THREAD_LOCAL);
}

void* end_graph(void) {
    void *graph, *executable;
    CUDA(cuStreamEndCapture, stream, &graph), CUDA(cuGraphInstantiateWithFlags, &executable, graph);
    return executable;
}

void replay(void* graph) { CUDA(cuGraphLaunch, graph, stream); }
