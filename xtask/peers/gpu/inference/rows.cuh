// Copies and sums of rows. Each thread of a block takes a few vectors, whose loads are all in flight together.
#pragma once
#include "player.cuh"

constexpr int ROW_VECTORS_PER_THREAD = 2;

inline int row_threads(const Case& c) {
    if (c.vectors() % (32 * ROW_VECTORS_PER_THREAD) != 0 || c.width > 8192) fail("the experts need a multiple of 512 up to 8192 as their width");
    return c.vectors() / ROW_VECTORS_PER_THREAD;
}

// A thread's part of a row.
struct RowPart {
    Vector of[ROW_VECTORS_PER_THREAD];

    __device__ static RowPart read(const bf16* rows, size_t row) {
        RowPart part;
#pragma unroll
        for (int v = 0; v < ROW_VECTORS_PER_THREAD; v++) part.of[v] = load(reinterpret_cast<const Vector*>(rows) + place(row, v));
        return part;
    }

    __device__ void write(bf16* rows, size_t row) const {
#pragma unroll
        for (int v = 0; v < ROW_VECTORS_PER_THREAD; v++) store(reinterpret_cast<Vector*>(rows) + place(row, v), of[v]);
    }

   private:
    __device__ static size_t place(size_t row, int v) { return (row * ROW_VECTORS_PER_THREAD + v) * blockDim.x + threadIdx.x; }
};

// A row of a buffer, and its weight in a sum. A negative row is left out.
struct Term {
    const bf16* rows;
    int row;
    float weight;
};

// The sum in f32 of `term(0)` to `term(TERMS - 1)`, which are read two at a time.
template <int TERMS, typename Function>
__device__ RowPart weighted_sum(Function term) {
    constexpr int BATCH = 2, ELEMENTS = ROW_VECTORS_PER_THREAD * Vector::LENGTH;
    static_assert(TERMS % BATCH == 0);
    float sums[ELEMENTS] = {};
#pragma unroll
    for (int first = 0; first < TERMS; first += BATCH) {
        Term terms[BATCH];
        RowPart parts[BATCH];
#pragma unroll
        for (int t = 0; t < BATCH; t++) terms[t] = term(first + t);
#pragma unroll
        for (int t = 0; t < BATCH; t++) parts[t] = terms[t].row >= 0 ? RowPart::read(terms[t].rows, terms[t].row) : RowPart{};
#pragma unroll
        for (int t = 0; t < BATCH; t++)
#pragma unroll
            for (int i = 0; i < ELEMENTS; i++) sums[i] += terms[t].weight * float(parts[t].of[i / Vector::LENGTH].of[i % Vector::LENGTH]);
    }
    RowPart sum;
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) sum.of[i / Vector::LENGTH].of[i % Vector::LENGTH] = sums[i];
    return sum;
}
