// What a running block may touch. As on a GPU, an access with no right to the memory ends the kernel, and leaves an
// error in its context.
#pragma once
#include <cstddef>
#include <cstdint>

struct Context;

// How the module that a kernel came from reaches a multicast address.
enum class Multimem { Not, ByInstruction, ByLoop };

// A range that the running block has used, and what it may do there.
struct Translation {
    uint64_t start, size;
    bool may_write, is_on_another_gpu;
};
constexpr size_t TRANSLATIONS = 128;

// What goes wrong with a kernel's stores to another GPU, over a link on which copies work.
enum class PeerStores { Sound, Lost, HeldUntilTheEnd, DataTrailsFlags };

struct Running {
    Context* context;
    Multimem multimem;
    PeerStores peer_stores;
    Translation translations[TRANSLATIONS];
};
extern thread_local constinit Running running;

void begin_block(Context* context, Multimem multimem);
void end_block();
// Leaves the block if another of its context has faulted.
void heed_faults();
// Ends the kernel with an error, as the instruction of that name does.
[[noreturn]] void trap();
void translate(Translation& entry, uint64_t address, size_t size, bool writes);

// Room for a store that lands when the block ends, if at all.
void* hold_store(uint64_t address, size_t size);

// Data goes by plain stores, and flags and packets by pushes.
enum class Use { Load, Store, Push };

// Where an access takes effect.
inline void* check_access(uint64_t address, size_t size, Use use) {
    bool writes = use != Use::Load;
    Translation& entry = running.translations[(address >> 16 ^ address >> 23) % TRANSLATIONS];
    uint64_t offset = address - entry.start;
    if (offset >= entry.size || offset + size > entry.size || (writes && !entry.may_write)) translate(entry, address, size, writes);
    bool is_sound = running.peer_stores == PeerStores::Sound || (running.peer_stores == PeerStores::DataTrailsFlags && use == Use::Push);
    return writes && !is_sound && entry.is_on_another_gpu ? hold_store(address, size) : reinterpret_cast<void*>(address);
}

// How many members stand behind a multicast address, and where each holds its bytes.
uint32_t replica_count(uint64_t address);
uint64_t replica_address(uint64_t address, uint32_t member);
