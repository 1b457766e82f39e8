// Rows of F32, F16 or BF16 elements, eight at a time, and what the steps on whole rows share.
#pragma once
#include "arithmetic.hpp"
#include "piece.hpp"
#include "watchdog.hpp"

namespace weftline {

// The steps on rows are compiled for a few forms, so that the common ones decide nothing in their loops.
// A wide form has rows that are whole multiples of 16 bytes, at such addresses.
template <u32 TYPE>
struct WideForm {
    static constexpr bool IS_WIDE = true;
    static constexpr u32 DEPTH = gpu::ADD_DEPTH, type = TYPE;
};

struct AnyForm {
    static constexpr bool IS_WIDE = false;
    static constexpr u32 DEPTH = 1;
    u32 type;
};

// Calls `visit` with the form for rows of `type`.
template <typename Visit>
INLINE void with_form(u32 type, bool is_wide, Visit visit) {
    if constexpr (!gpu::COMPACT) {
        if (is_wide && type == BF16) return visit(WideForm<BF16>{});
        if (is_wide && type == F16) return visit(WideForm<F16>{});
    }
    visit(AnyForm{type});
}

INLINE u32 element_shift(u32 type) { return type == F32 ? 2 : 1; }

// The four elements of a word of F16 or BF16.
INLINE void decode_word(u32 type, u64 word, float* values) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) values[i] = type == BF16 ? BFloat16::decode(word >> 16 * i) : Float16::decode(word >> 16 * i);
}

INLINE u64 encode_word(u32 type, const float* v) {
    if (type == BF16) return gpu::to_bf16_pair(v[0], v[1]) | u64(gpu::to_bf16_pair(v[2], v[3])) << 32;
    return gpu::to_f16_pair(v[0], v[1]) | u64(gpu::to_f16_pair(v[2], v[3])) << 32;
}

// Eight elements, as they lie in memory. Only F32 needs the later two words.
struct Octet {
    u64 words[4];

    INLINE void decode(u32 type, float (&values)[8]) const {
        if (type != F32) return decode_word(type, words[0], values), decode_word(type, words[1], values + 4);
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] = Float32::decode(words[i / 2] >> 32 * (i % 2));
    }

    static INLINE Octet encode(u32 type, const float (&values)[8]) {
        if (type != F32) return {{encode_word(type, values), encode_word(type, values + 4), 0, 0}};
        Octet octet;
#pragma unroll
        for (u32 i = 0; i < 4; i++) octet.words[i] = Float32::encode(values[2 * i]) | Float32::encode(values[2 * i + 1]) << 32;
        return octet;
    }
};

// The elements of a row of `width` from `at` on. Those past the row's end are zeroes.
template <typename Form>
INLINE Octet load_octet(Form form, u64 row, u32 at, u32 width, u64 policy) {
    u32 shift = element_shift(form.type);
    u64 address = row + (at << shift);
    Pair low = {}, high = {};
    if (Form::IS_WIDE || (at + 8 <= width && address % 16 == 0)) {
        gpu::load_pair_if(at < width, address, policy, low);
        if (form.type == F32) high = gpu::load_pair(address + 16, policy);
    } else if (at < width) {
        // Shifting the parts in from the last keeps the words in registers, and the loop short.
#pragma unroll 1
        for (u32 left = min(width - at, 8u) << shift; left != 0; left -= 2) {
            high = {high.low << 16 | low.high >> 48, high.high << 16 | high.low >> 48};
            low = {low.low << 16 | gpu::load<u16>(address + left - 2), low.high << 16 | low.low >> 48};
        }
    }
    return {{low.low, low.high, high.low, high.high}};
}

// `at` is below `width`.
template <typename Form>
INLINE void store_octet(Form form, u64 row, u32 at, u32 width, Octet octet, u64 policy) {
    u32 shift = element_shift(form.type);
    u64 address = row + (at << shift), (&words)[4] = octet.words;
    if (Form::IS_WIDE || (at + 8 <= width && address % 16 == 0)) {
        gpu::store_pair(address, {words[0], words[1]}, policy);
        if (form.type == F32) gpu::store_pair(address + 16, {words[2], words[3]}, policy);
    } else {
#pragma unroll 1
        for (u32 done = 0; done < min(width - at, 8u) << shift; done += 2) {
            gpu::store<u16>(address + done, words[0]);
#pragma unroll
            for (u32 i = 0; i < 4; i++) words[i] = words[i] >> 16 | (i < 3 ? words[(i + 1) % 4] << 48 : 0);
        }
    }
}

constexpr float E4M3_LIMIT = 448.0f;

INLINE float magnitude(float a) { return bit_cast<float>(bit_cast<u32>(a) & 0x7fffffff); }

// The scale with which values of up to `peak` fill the range of E4M3.
INLINE float scale_for(float peak) { return gpu::divide(gpu::greater_of(peak, bit_cast<float>(LEAST_PEAK_BITS)), E4M3_LIMIT); }

// COUNT values times `inverse`, with the bits of `E4M3::encode` but without its call and its branches.
template <u32 COUNT>
INLINE u64 quantise(const float (&values)[COUNT], float inverse) {
    u64 codes = 0;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
        float a = values[i] * inverse, size = magnitude(a);
        u32 word = bit_cast<u32>(size), normal = min(((word + 0x7ffff + (word >> 20 & 1)) >> 20) - (120 << 3), 0x7eu);
        // The last bit of 2^14 weighs as much as the least subnormal, so the addition rounds.
        u32 code = (size < 0x1p-6f ? bit_cast<u32>(size + 0x1p14f) & 0xf : normal) | (bit_cast<u32>(a) >> 24 & 0x80);
        codes |= u64(a != a ? 0x7f : code) << 8 * i;
    }
    return codes;
}

// The record of a step's operands, which follows their common start.
INLINE const u64* operand_words(const Piece& piece) { return piece.image + (piece.work.more_buffers_at + sizeof(Operands) / 8); }

// The whole block copies that record to its shared memory.
template <typename Record>
INLINE void fetch_operands(const Piece& piece, Record& record) {
    for (u32 i = gpu::thread_index(); i < sizeof(Record) / 8; i += gpu::thread_count())
        reinterpret_cast<u64*>(&record)[i] = gpu::load_image(operand_words(piece) + i);
    gpu::barrier();
}

// The block's threads share the numbers below `count`, and so do its warps.
template <typename Visit>
INLINE void for_threads(u32 count, Visit visit) {
#pragma unroll 1
    for (u32 i = gpu::thread_index(); i < count; i += gpu::thread_count()) visit(i);
}

template <typename Visit>
INLINE void for_warps(u32 count, Visit visit) {
#pragma unroll 1
    for (u32 i = warp(); i < count; i += warps()) visit(i);
}

INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

}  // namespace weftline
