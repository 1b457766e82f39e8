/* Every collective, operator and type, on host memory. */
#include "check.h"

static float value(int rank, int index) { return (rank + 1) * (index % 97 + 1); }
static float sum(int index) { return 6 * value(0, index); }

void collectives(ncclComm_t comm, int me, float* in, float* out) {
#define EXPECT(call, n, expected)                \
    EACH(i, WHOLE) in[i] = value(me, i), out[i] = -1; \
    OK(call);                                    \
    EACH(i, WHOLE) CHECK(out[i] == (i < (n) ? (expected) : -1))
    EXPECT(ncclAllReduce(in, out, PART, ncclFloat, ncclSum, comm, NULL), PART, sum(i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclProd, comm, NULL), 5, value(0, i) * value(1, i) * value(2, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclMax, comm, NULL), 5, value(2, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclMin, comm, NULL), 5, value(0, i));
    EXPECT(ncclAllReduce(in, out, 5, ncclFloat, ncclAvg, comm, NULL), 5, value(1, i));
    EXPECT(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL), 0, 0);
    EXPECT(ncclReduce(in, me == 1 ? out : NULL, PART, ncclFloat, ncclSum, 1, comm, NULL), me == 1 ? PART : 0, sum(i));
    EXPECT(ncclReduceScatter(in, out, PART, ncclFloat, ncclSum, comm, NULL), PART, sum(me * PART + i));
    EXPECT(ncclAllGather(in, out, PART, ncclFloat, comm, NULL), WHOLE, value(i / PART, i % PART));
    EXPECT(ncclAlltoAll(in, out, PART, ncclFloat, comm, NULL), WHOLE, value(i / PART, me * PART + i % PART));
    EXPECT(ncclBroadcast(me == 2 ? in : NULL, out, PART, ncclFloat, 2, comm, NULL), PART, value(2, i));
    EXPECT(ncclGather(in, me ? NULL : out, PART, ncclFloat, 0, comm, NULL), me ? 0 : WHOLE, value(i / PART, i % PART));
    EXPECT(ncclScatter(me == 1 ? in : NULL, out, PART, ncclFloat, 1, comm, NULL), PART, value(1, me * PART + i));
    int next = (me + 1) % RANKS, previous = (me + 2) % RANKS;
    EXPECT(ncclGroupStart() || ncclSend(in, PART, ncclFloat, next, comm, NULL) ||
               ncclRecv(out, PART, ncclFloat, previous, comm, NULL) || ncclGroupEnd(),
           PART, value(previous, i));

    float factor = me;
    EACH(residence, 2) {
        ncclRedOp_t op;
        OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, residence, comm));
        EXPECT(ncclAllReduce(in, out, PART, ncclFloat, op, comm, NULL), PART, 8 * value(0, i));
        REFUSED(ncclAllReduce(in, out, 1, ncclInt, op, comm, NULL), ncclInvalidArgument, "the factor is f32");
        OK(ncclRedOpDestroy(op, comm));
        REFUSED(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "not an operator");
    }
    OK(ncclBcast(in, PART, ncclFloat, 1, comm, NULL));
    EACH(i, PART) CHECK(in[i] == value(1, i));
}

/* Each type's bits for the number 1, and for the sum of three of those. */
void types(ncclComm_t comm) {
    const unsigned long long bits[ncclNumTypes][2] = {
        {1, 3}, {1, 3}, {1, 3}, {1, 3}, {1, 3}, {1, 3}, {0x3c00, 0x4200}, {0x3f800000, 0x40400000},
        {0x3ffull << 52, 0x4008ull << 48}, {0x3f80, 0x4040}, {0x38, 0x44}, {0x3c, 0x42}};
    const int sizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    EACH(type, ncclNumTypes) {
        unsigned long long out = ~0ull;
        OK(ncclAllReduce(bits[type], &out, 1, type, ncclSum, comm, NULL));
        CHECK(out == (bits[type][1] | (sizes[type] == 8 ? 0 : ~0ull << 8 * sizes[type])));
    }
}

