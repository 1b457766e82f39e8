// A library with NCCL's interface, opened by its path, so that several can live in one process.
#pragma once
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "../../../nccl-abi/include/nccl.h"

[[noreturn]] inline void fail(const std::string& message) {
    std::fprintf(stderr, "error: %s\n", message.c_str());
    std::_Exit(1);
}

#define CHECK(call) \
    if (int code = (call)) fail(#call " failed with code " + std::to_string(code))

inline void* open_library(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    return handle ? handle : (fail(dlerror()), nullptr);
}

inline void* symbol(void* handle, const char* name) {
    void* address = dlsym(handle, name);
    return address ? address : (fail(dlerror()), nullptr);
}

// A function that the library lacks is null.
struct Library {
    void* handle;
#define FUNCTION(name) decltype(&nccl##name) name = reinterpret_cast<decltype(&nccl##name)>(dlsym(handle, "nccl" #name))
    FUNCTION(GetUniqueId);
    FUNCTION(CommInitRankConfig);
    FUNCTION(MemAlloc);
    FUNCTION(CommWindowRegister);
    FUNCTION(AllReduce);
    FUNCTION(AllGather);
    FUNCTION(ReduceScatter);
    FUNCTION(AlltoAll);
    FUNCTION(Broadcast);
    FUNCTION(Send);
    FUNCTION(Recv);
    FUNCTION(GroupStart);
    FUNCTION(GroupEnd);
#undef FUNCTION
};
