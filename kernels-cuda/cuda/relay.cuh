// The express kernel's transfers. Their places are sorted by kind, so that a thread seldom has to branch on one.
#pragma once
#include "brief.cuh"

// Addresses are those of piece 0 and half 0. A word per source and then per target starts at word `places`.
// A source has its packets' offset in the arena, and above that their writer. A target is the address of packets.
struct alignas(8) Relay {
    u64 input;   // 0 unless the input is a source.
    u64 output;  // 0 unless the output is written, besides the targets.
    u32 size;    // Of the whole part, in bytes.
    u8 places;
    u8 sources;
    u8 targets;
    u8 order;  // The input's number among the sources, or 127, and in the top bit whether a reduction finishes.

    INLINE u32 input_at() const { return order & 127; }
    INLINE bool finishes() const { return order >> 7; }
};
static_assert(sizeof(Relay) == 24, "the host's Relay");

// A thread's share of a relay: 8 bytes from `at`, and in a deep step more at distances of 256. Buffers are aligned to 8.
struct Tile {
    Relay relay;
    const u64* places;
    u32 start;    // Of the chunk in its part.
    u32 at, end;  // In the chunk.

    INLINE bool has(u32 u) const { return at + 256 * u < end; }
    INLINE u64 read(u32 u) const { return relay.input != 0 ? load_word(relay.input + start, at + 256 * u, end) : 0; }
};

// Waits for the packets of the sources from `first` on. The words of the input and of absent sources stay as they are.
template <u32 BREADTH, u32 DEPTH>
INLINE bool receive(const Brief& brief, const Tile& tile, u32 first, u64 (&words)[BREADTH][DEPTH]) {
    u32 left = tile.relay.sources - first, own = tile.relay.input_at() - first;
    u32 polled = (left < BREADTH ? (1 << left) - 1 : ~0u) ^ (own < BREADTH ? 1 << own : 0);
    u64 base = brief.batch.arena + (brief.packets() + 2 * tile.at), addresses[BREADTH];
#pragma unroll
    for (u32 s = 0; s < BREADTH; s++) addresses[s] = base + (polled >> s & 1 ? u32(tile.places[first + s]) : 0);
    auto writer = [&](u32 s) { return u32(tile.places[first + s] >> 32); };
    return brief.gather(addresses, polled, [&](u32 u) { return tile.has(u); }, writer, words);
}

// Replaces `words`, which hold the input, with the sum of all sources.
template <u32 BREADTH, u32 DEPTH>
INLINE bool add_sources(const Brief& brief, const Tile& tile, Sum sum, u64 (&words)[DEPTH]) {
    return sum.with_format([&](auto format) {
        Fold fold{SUM, false, sum.divisor};
        Unit<decltype(format)> sums[DEPTH];
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) sums[u].start(sum.nothing());
#pragma unroll 1
        for (u32 first = 0; first < tile.relay.sources; first += BREADTH) {
            u64 terms[BREADTH][DEPTH];
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) terms[i / DEPTH][i % DEPTH] = sum.nothing();
            if (!receive(brief, tile, first, terms)) return false;
#pragma unroll
            for (u32 i = 0; i < BREADTH * DEPTH; i++) {
                u32 s = i / DEPTH, u = i % DEPTH;
                sums[u].take(false, first + s == tile.relay.input_at() ? words[u] : terms[s][u], fold);
            }
        }
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) words[u] = sums[u].finish(fold);
        return true;
    });
}

// `first_word` is what `tile.read(0)` gave. False if this thread gave up a wait.
template <u32 DEPTH>
INLINE bool run_tile(const Brief& brief, const Tile& tile, u64 first_word) {
    const Relay& relay = tile.relay;
    u64 words[1][DEPTH] = {{first_word}};
#pragma unroll
    for (u32 u = 1; u < DEPTH; u++) words[0][u] = tile.read(u);
    if (relay.sources == 1 && !relay.finishes()) {
        if (relay.input == 0 && !receive(brief, tile, 0, words)) return false;
    } else {
        Sum sum(brief.job);
        if (!relay.finishes()) sum.divisor = 0;
        bool is_narrow = DEPTH > 1 || relay.sources == 2;
        if (!(is_narrow ? add_sources<2>(brief, tile, sum, words[0]) : add_sources<8>(brief, tile, sum, words[0]))) return false;
    }

    u32 offset = brief.packets() + 2 * tile.at, tag = tag_of(brief.sequence);
#pragma unroll 1
    for (u32 t = 0; t < relay.targets; t++) {
        u64 address = tile.places[relay.sources + t] + offset;
#pragma unroll
        for (u32 u = 0; u < DEPTH; u++) push_pair_if(u == 0 || tile.has(u), address + 512 * u, packets_of(words[0][u], tag));
    }
    if (relay.output == 0) return true;
#pragma unroll
    for (u32 u = 0; u < DEPTH; u++) store_word(relay.output + tile.start, tile.at + 256 * u, tile.end, words[0][u]);
    return true;
}
