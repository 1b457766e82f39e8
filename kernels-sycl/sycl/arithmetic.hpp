// Reductions on a block of elements, to the bits that hal-core's `Operator` documents.
//
// A format has the `Value` in which it computes, and turns an element's bits into one and back.
#pragma once
#include "access.hpp"

template <typename Word, u32 BITS>
struct Whole {
    using Value = Word;
    static constexpr u32 WIDTH = BITS;
    static constexpr Word MASK = Word(~Word(0)) >> (8 * sizeof(Word) - BITS);

    // The sign bit, or 0 for an unsigned type. Both then share their code.
    Word sign;

    INLINE explicit Whole(bool is_signed) : sign(Word(is_signed) << (BITS - 1)) {}
    INLINE Word decode(u64 element) const { return Word(element) & MASK; }
    INLINE u64 encode(Word value) const { return value & MASK; }
    INLINE Word extreme(Word a, Word b, bool least) const { return ((a ^ sign) < (b ^ sign)) == least ? a : b; }
    INLINE Word divide(Word sum, u32 divisor) const {
        bool is_negative = sum & sign;
        Word quotient = ((is_negative ? 0 - sum : sum) & MASK) / divisor;
        return is_negative ? 0 - quotient : quotient;
    }
};

template <typename Real, typename Signed, u32 BITS>
struct Fractional {
    using Value = Real;
    static constexpr u32 WIDTH = BITS;
    static constexpr u64 NOT_A_NUMBER = (1ull << (BITS - 1)) - 1;

    // As signed integers, floats are in order once the negative ones are mirrored. That puts -0 below +0.
    static INLINE Signed rank(Real value) {
        Signed raw = sycl::bit_cast<Signed>(value);
        return raw < 0 ? raw ^ std::numeric_limits<Signed>::max() : raw;
    }
    INLINE Real extreme(Real a, Real b, bool least) const {
        return a != a || (b == b && (rank(a) < rank(b)) == least) ? a : b;
    }
    // A GPU rounds only the quotient of doubles correctly. They have enough bits for rounding twice to do no harm.
    INLINE Real divide(Real sum, u32 divisor) const { return Real(double(sum) / double(divisor)); }
};

struct Binary64 : Fractional<double, i64, 64> {
    INLINE double decode(u64 element) const { return sycl::bit_cast<double>(element); }
    INLINE u64 encode(double value) const { return value == value ? sycl::bit_cast<u64>(value) : NOT_A_NUMBER; }
};

struct Binary32 : Fractional<float, i32, 32> {
    INLINE float decode(u64 element) const { return sycl::bit_cast<float>(u32(element)); }
    INLINE u64 encode(float value) const { return value == value ? sycl::bit_cast<u32>(value) : NOT_A_NUMBER; }
};

struct Binary16 : Fractional<float, i32, 16> {
    INLINE float decode(u64 element) const { return sycl::bit_cast<_Float16>(u16(element)); }
    INLINE u64 encode(float value) const { return value == value ? sycl::bit_cast<u16>(_Float16(value)) : NOT_A_NUMBER; }
};

// The upper bits of a float's, rounded to nearest even.
INLINE u32 round_off(u32 raw, u32 dropped) { return (raw + (raw >> dropped & 1) + (1u << (dropped - 1)) - 1) >> dropped; }

// SYCL's own bfloat16 calls a library that a driver does not have.
struct BFloat16 : Fractional<float, i32, 16> {
    INLINE float decode(u64 element) const { return sycl::bit_cast<float>(u32(element) << 16); }
    INLINE u64 encode(float value) const { return value == value ? round_off(sycl::bit_cast<u32>(value), 16) : NOT_A_NUMBER; }
};

// Both 8-bit floats. Their fields fit those of a binary16, with another bias.
struct ByteFloat : Fractional<float, i32, 8> {
    bool is_e4m3;

    INLINE explicit ByteFloat(bool e4m3) : is_e4m3(e4m3) {}
    INLINE float decode(u64 element) const {
        u32 sign = u32(element) & 0x80, magnitude = u32(element) & 0x7f;
        bool is_narrower = is_e4m3 && magnitude != NOT_A_NUMBER;
        return Binary16().decode(sign << 8 | magnitude << (is_narrower ? 7 : 8)) * (is_narrower ? 256.0f : 1.0f);
    }
    INLINE u64 encode(float value) const {
        u32 mantissa = is_e4m3 ? 3 : 2, rebias = is_e4m3 ? 127 - 7 : 127 - 15, overflow = is_e4m3 ? 0x7e : 0x7c;
        u32 raw = sycl::bit_cast<u32>(value), magnitude = raw & 0x7fffffff;
        // Adding a float whose last bit is worth the least subnormal leaves the rounded code in the low bits.
        u32 anchor = (rebias + 24 - mantissa) << 23;
        u32 subnormal = sycl::bit_cast<u32>(sycl::bit_cast<float>(magnitude) + sycl::bit_cast<float>(anchor)) - anchor;
        u32 normal = round_off(magnitude, 23 - mantissa) - (rebias << mantissa);
        u32 code = magnitude >> 23 <= rebias ? subnormal : normal < overflow ? normal : overflow;
        return value == value ? code | raw >> 31 << 7 : NOT_A_NUMBER;
    }
};

// The elements of a block, while they are being folded.
template <typename Format>
struct Elements {
    static constexpr u32 WIDTH = Format::WIDTH, COUNT = 8 * BLOCK / WIDTH;
    typename Format::Value values[COUNT];

    INLINE Elements(Format format, Block data) {
        u64 halves[2] = {data.x | u64(data.y) << 32, data.z | u64(data.w) << 32};
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) values[i] = format.decode(halves[i * WIDTH / 64] >> i * WIDTH % 64);
    }

    INLINE Block encode(Format format) const {
        u64 halves[2] = {};
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) halves[i * WIDTH / 64] |= format.encode(values[i]) << i * WIDTH % 64;
        return Block{u32(halves[0]), u32(halves[0] >> 32), u32(halves[1]), u32(halves[1] >> 32)};
    }

    INLINE void fold(Format format, u32 op, const Elements& other) {
        if (op == PRODUCT) {
#pragma unroll
            for (u32 i = 0; i < COUNT; i++) values[i] *= other.values[i];
        } else if (op == MAX || op == MIN) {
#pragma unroll
            for (u32 i = 0; i < COUNT; i++) values[i] = format.extreme(values[i], other.values[i], op == MIN);
        } else {
#pragma unroll
            for (u32 i = 0; i < COUNT; i++) values[i] += other.values[i];
        }
    }

    // Each product is rounded to the element type.
    INLINE void scale(Format format, u64 factor) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) values[i] = format.decode(format.encode(values[i] * format.decode(factor)));
    }

    INLINE void weigh(u32 weight) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) values[i] *= typename Format::Value(weight);
    }

    // Division is long, so its code is there once, and the values take turns at the front.
    INLINE void divide(Format format, u32 divisor) {
#pragma unroll 1
        for (u32 turn = 0; turn < COUNT; turn++) {
            auto quotient = format.divide(values[0], divisor);
#pragma unroll
            for (u32 i = 1; i < COUNT; i++) values[i - 1] = values[i];
            values[COUNT - 1] = quotient;
        }
    }
};
