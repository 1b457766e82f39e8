/* What the C tests share. They also build against NVIDIA's header, which proves that our layouts are NCCL's. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef WEFTLINE_NCCL
#include <nccl_device/host.h>
ncclResult_t weftlineCommInitFromEnv(ncclComm_t* comm, ncclConfig_t* config);
const char* weftlineGetVersion(void);
#endif

#define CHECK(fact) ((fact) ? (void)0 : fail(__FILE__, __LINE__, #fact))
#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define EACH(i, n) for (int i = 0; i < (int)(n); i++)
enum { RANKS = 3, PART = 40000, WHOLE = RANKS * PART };

void fail(const char* file, int line, const char* fact);
/* Waits for what a communicator has in progress, and returns its state. */
ncclResult_t settle(ncclComm_t comm);
/* Checks that a communicator works, and has this rank in this place. */
void check_place(ncclComm_t comm, int rank, int ranks);

/* device.c: the CPU, or with WEFTLINE_BACKEND=cuda a GPU. On the CPU, streams and events are null. */
extern int on_gpu, device;
extern cudaStream_t stream;
void open_device(void);
cudaStream_t new_stream(void);
cudaEvent_t new_event(void);
/* Holds `stream` back or lets it go, and says whether what an event has recorded is still to come. */
int can_hold(void);
void hold(int holds_back);
int is_pending(cudaEvent_t event);
void finish(cudaStream_t awaited);
/* Memory from ncclMemAlloc, with first, first + 1 and so on. */
int* series(int count, int first);
/* These wait for `stream` first. */
enum direction { TO_DEVICE, TO_HOST };
void copy_bytes(void* target, const void* source, size_t size, enum direction direction);
void fill(int* numbers, int count, int first);
int holds(const int* numbers, int count, int first);
/* Captures what is issued on `stream` between the two calls, and replays that. They need a GPU. */
void begin_graph(void);
void* end_graph(void);
void replay(void* graph);

/* The subjects. Those that take a communicator run on each of its RANKS ranks. */
void collectives(ncclComm_t comm, int me, float* in, float* out);
void types(ncclComm_t comm);
void processes(void);
void one_thread(void);
void stranger(void);
void symbols(const char* list);
void leniency(ncclComm_t comm, int me);
void call_configs(ncclComm_t comm, int me);
void addresses(ncclComm_t comm, int me);
void one_sided(ncclComm_t comm, int me);
void grouped_windows(void);
void windows_of_one_thread(void);
void lone_windows(void);
void suspension(ncclComm_t comm, int me);
void growth(ncclComm_t comm, int me);
