/* Calls on which the ranks differ, in ways that NCCL lets pass. */
#include "check.h"

void leniency(ncclComm_t comm, int me) {
    int *in = series(WHOLE, me * WHOLE), *out = series(WHOLE, -WHOLE), next = (me + 1) % RANKS, previous = (me + 2) % RANKS;

    /* Only some ranks make empty collectives, alone and in a group. Their arguments are still checked. */
    if (me == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream));
    if (me == 1) OK(ncclBroadcast(NULL, NULL, 0, ncclInt, 2, comm, stream));
    REFUSED(ncclBroadcast(NULL, NULL, 0, ncclInt, RANKS, comm, stream), ncclInvalidArgument, "out of range");
    OK(ncclGroupStart());
    if (me == 2) OK(ncclAllGather(in, out, 0, ncclInt, comm, stream));
    OK(ncclBroadcast(in, out, PART, ncclInt, 1, comm, stream));
    if (me != 1) OK(ncclAlltoAll(in, out, 0, ncclInt, comm, stream));
    OK(ncclGroupEnd());
    CHECK(holds(out, PART, WHOLE));

    /* Each rank has a type of its own for the same bytes. */
    ncclDataType_t type = (ncclDataType_t[]){ncclInt8, ncclBfloat16, ncclFloat64}[me];
    size_t count = PART * sizeof(int) / (size_t[]){1, 2, 8}[me];
    OK(ncclBroadcast(in, out, count, type, 2, comm, stream));
    CHECK(holds(out, PART, 2 * WHOLE));
    OK(ncclAllGather(in, out, count, type, comm, stream));
    EACH(rank, RANKS) CHECK(holds(out + rank * PART, PART, rank * WHOLE));
    OK(ncclAlltoAll(in, out, count, type, comm, stream));
    EACH(rank, RANKS) CHECK(holds(out + rank * PART, PART, rank * WHOLE + me * PART));
    OK(ncclScatter(in, out, count, type, 1, comm, stream));
    CHECK(holds(out, PART, WHOLE + me * PART));
    OK(ncclGather(in + 1, out, count, type, 0, comm, stream));
    if (me == 0) EACH(rank, RANKS) CHECK(holds(out + rank * PART, PART, rank * WHOLE + 1));

    /* An empty send is matched by an empty receive, as any other is. */
    OK(ncclGroupStart());
    OK(ncclSend(NULL, 0, type, next, comm, stream)), OK(ncclRecv(NULL, 0, type, previous, comm, stream));
    OK(ncclSend(in, count, type, next, comm, stream)), OK(ncclRecv(out, count, type, previous, comm, stream));
    OK(ncclSend(in, 8, ncclInt8, me, comm, stream)), OK(ncclRecv(out + PART, 2, ncclFloat, me, comm, stream));
    OK(ncclGroupEnd());
    CHECK(holds(out, PART, previous * WHOLE) && holds(out + PART, 2, me * WHOLE));
    OK(ncclMemFree(in)), OK(ncclMemFree(out));
}
