"""Every operation, with results worked out in NumPy. Each scenario is one rank's part, in any framework."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import weftline


def part(rank, length, dtype=np.float32):
    return (np.arange(length) % 7 + 10 * rank + 1).astype(dtype)


def reductions(communicator, xp):
    rank, ranks = communicator.rank, range(communicator.size)
    for dtype, length in [(np.float32, 5), (np.int64, 0), (np.float64, 70_000), (np.uint8, 3), (np.float16, 9)]:
        x = xp.output(part(rank, length, dtype))
        communicator.all_reduce(x)
        assert_array_equal(xp.read(x), sum(part(each, length, dtype) for each in ranks), strict=True)

    parts = np.array([part(each, 6) for each in ranks])
    x, out = xp.input(parts[rank].reshape(2, 3)), xp.output(np.zeros(6, np.float32))
    for op, fold in {"prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}.items():
        communicator.all_reduce(x, out, op=op)
        assert_array_equal(xp.read(out), fold(parts, axis=0))
    communicator.all_reduce(x, out, factor=rank + 0.5)
    assert_array_equal(xp.read(out), (np.array(ranks) + 0.5) @ parts)

    x = xp.output(parts[rank])
    communicator.reduce(x, root=1)
    assert_array_equal(xp.read(x), parts.sum(0) if rank == 1 else parts[rank])

    for counts in None, [2 * each for each in ranks]:
        ends = np.cumsum([0, *(counts or [3] * len(ranks))])
        out = xp.output(np.zeros(ends[rank + 1] - ends[rank], np.complex64))
        communicator.reduce_scatter(xp.input(part(rank, ends[-1]) * np.complex64(1 + 2j)), out, counts=counts)
        whole = sum(part(each, ends[-1]) for each in ranks) * (1 + 2j)
        assert_array_equal(xp.read(out), whole[ends[rank] : ends[rank + 1]])


def moves(communicator, xp):
    rank, size, ranks = communicator.rank, communicator.size, range(communicator.size)
    # The library has no int16, so these counts must be scaled to bytes.
    for dtype in np.int32, np.int16:
        for counts in None, [2 * each for each in ranks]:
            parts = [part(each, counts[each] if counts else 3, dtype) for each in ranks]
            whole = np.concatenate(parts)
            out = xp.output(0 * whole)
            communicator.all_gather(xp.input(parts[rank]), out, counts=counts)
            assert_array_equal(xp.read(out), whole)

            out = xp.output(0 * whole)
            communicator.gather(xp.input(parts[rank]), out, root=1, counts=counts)
            assert_array_equal(xp.read(out), whole * (rank == 1))

            out = xp.output(0 * parts[rank])
            communicator.scatter(xp.input(whole) if rank == 1 else None, out, root=1, counts=counts)
            assert_array_equal(xp.read(out), parts[rank])

        x = xp.output(part(rank, size, dtype))
        communicator.all_to_all(x)
        assert_array_equal(xp.read(x), [part(each, size)[rank] for each in ranks])

        # Rank r gets r + 1 elements from each rank.
        send, receive = [each + 1 for each in ranks], [rank + 1] * size
        x, out = xp.input(np.full(sum(send), rank + 1, dtype)), xp.output(np.zeros(sum(receive), dtype))
        communicator.all_to_all(x, out, send_counts=send, receive_counts=receive)
        assert_array_equal(xp.read(out), np.repeat(send, rank + 1))

        out, ones, gaps = xp.output(np.full(2 * size, -1, dtype)), [1] * size, [2 * each for each in ranks]
        communicator.all_to_all(x, out, send_counts=ones, receive_counts=ones, send_offsets=ones, receive_offsets=gaps)
        assert_array_equal(xp.read(out), [value for each in ranks for value in (each + 1, -1)])

    x = (xp.input if rank == 1 else xp.output)(part(rank, 4))
    communicator.broadcast(x, root=1)
    assert rank == 1 or xp.read(x).tolist() == part(1, 4).tolist()
    communicator.barrier()


def exchanges(communicator, xp):
    rank, size = communicator.rank, communicator.size
    before, after = (rank - 1) % size, (rank + 1) % size
    incoming, loss = xp.output(np.zeros(300_000, np.float32)), xp.output([1.0])
    with weftline.Group():
        communicator.send(xp.input(part(rank, 300_000)), after)
        communicator.receive(incoming, before)
        communicator.all_reduce(loss)
    assert_array_equal(xp.read(incoming), part(before, 300_000))
    assert xp.read(loss).tolist() == [size]


def windows(communicator, xp):
    rank, size = communicator.rank, communicator.size
    before, after = (rank - 1) % size, (rank + 1) % size
    for window in communicator.window((2, 4), "int16"), communicator.window_at(communicator.allocate(8, np.int16)):
        communicator.put(xp.input(np.int16([rank + 1, 7])), window, after, 1)
        communicator.put_blocks(xp.input(np.int16([4, 5, 6])), window, after, [(2, 3, 1), (0, 4, 2)])
        out, blocks = xp.output(np.zeros(3, np.int16)), xp.output(np.full(4, -1, np.int16))
        communicator.get(out, window, after, offset=1)
        with weftline.Group():
            communicator.get_blocks(blocks, window, after, np.array([[4, 2, 2]]))
            communicator.get_blocks(blocks, window, after, [(1, 0, 1)])
        communicator.get_blocks(window, window, after, [(5, 7, 1)])
        communicator.signal(window, after)
        communicator.wait(window, before)
        assert xp.read(out).tolist() == [rank + 1, 7, 6]
        assert xp.read(blocks).tolist() == [rank + 1, -1, 4, 5]
        assert np.asarray(window).ravel().tolist() == [0, before + 1, 7, 6, 4, 5, 0, 5]
        communicator.barrier()


def decode_fp8(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return np.where(codes >> 7, -1, 1) * np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)


def norms(communicator, xp):
    rank, ranks = communicator.rank, range(communicator.size)
    parts = [part(each, 3 * 16).reshape(3, 16) for each in ranks]
    weight, x = np.linspace(-1, 1, 16, dtype=np.float32), xp.input(parts[rank])

    def normalised(total, bias=0):
        return total / np.sqrt((total**2).mean(1, keepdims=True) + 100) * (weight + bias)

    in_place, residual = xp.output(parts[rank]), xp.output(parts[0])
    communicator.all_reduce_rmsnorm(in_place, xp.input(weight), epsilon=100, residual=residual, bias=1)
    assert_array_equal(xp.read(residual), sum(parts) + parts[0])
    assert_allclose(xp.read(in_place), normalised(sum(parts) + parts[0], 1), rtol=1e-5)

    wanted, codes = normalised(sum(parts)), xp.output(np.zeros((3, 16), np.uint8))
    for given, scale in (0.25, 0.25), (xp.input(np.float32([0.125])), 0.125):
        communicator.all_reduce_rmsnorm(x, xp.input(weight), codes, epsilon=100, scale=given)
        assert_allclose(decode_fp8(xp.read(codes)) * scale, wanted, rtol=0.07)
    scales = xp.output(np.zeros(3, np.float32))
    communicator.all_reduce_rmsnorm(x, xp.input(weight), codes, epsilon=100, row_scales=scales)
    assert_allclose(xp.read(scales), abs(wanted).max(1) / 448, rtol=1e-5)
    assert_allclose(decode_fp8(xp.read(codes)) * xp.read(scales)[:, None], wanted, rtol=0.07)


def counted(communicator, xp):
    rank, size = communicator.rank, communicator.size
    # Each rank has one row of two elements for rank 1.
    out, received = xp.output(np.zeros(2 * size, np.int16)), xp.output(np.full(size, 9))
    send = xp.input((np.arange(size) == 1).astype(np.int64))
    communicator.all_to_all_counted(xp.input(np.int16([rank, 5])), out, send, received, row=2)
    assert xp.read(received).tolist() == [rank == 1] * size
    assert xp.read(out).tolist() == [value * (rank == 1) for each in range(size) for value in (each, 5)]


def experts(communicator, xp):
    rank, size, width = communicator.rank, communicator.size, 128
    for fp8, halves in (False, False), (False, True), (True, False):
        handle = communicator.experts(2 * size, top_k=2, width=width, max_tokens=4, dtype="float32", fp8=fp8)
        assert handle.local_experts == handle.experts_of(rank) == range(2 * rank, 2 * rank + 2)
        tokens = np.float32([[rank + 1], [-rank - 2]]).repeat(width, 1)
        sent = xp.input(tokens), xp.input(np.array([[0, 3], [2, -1]], np.int32 if halves else np.int64))
        rows = xp.output(np.zeros((handle.max_rows, width), np.uint8 if fp8 else np.float32))
        counts = xp.output(np.zeros(2, np.int32))
        scales = xp.output(np.zeros((handle.max_rows, 1), np.float32)) if fp8 else None
        if halves:
            handle.dispatch_send(*sent)
            handle.dispatch_receive(rows, counts)
        else:
            handle.dispatch(*sent, rows, counts, scales)
        assert xp.read(counts).tolist() == [size * (expert in (0, 2, 3)) for expert in handle.local_experts]

        # An expert multiplies its rows by its number plus one.
        answers = np.float32(decode_fp8(xp.read(rows)) * xp.read(scales) if fp8 else xp.read(rows))
        factors = np.repeat(handle.local_experts, xp.read(counts)) + 1
        answers[: len(factors)] *= factors[:, None]
        weights, out = xp.input(np.float32([[0.5, 0.25], [2, 9]])), xp.output(0 * tokens)
        if halves:
            handle.combine_send(xp.input(answers))
            handle.combine_receive(weights, out)
        else:
            handle.combine(xp.input(answers), weights, out)
        assert_allclose(xp.read(out), tokens * [[1.5], [6]], rtol=1e-6)


ALL = [reductions, moves, exchanges, windows, norms, counted, experts]
