"""One rank of the tests on NVIDIA GPUs. The argument names the check."""

import contextlib
import functools
import gc
import signal
import sys
import threading
import time
import weakref

import frameworks
import numpy as np
import pytest
import scenarios
from jobs import interrupt

import weftline

# A kernel of this many cycles holds its stream for a tenth of a second, so a call that did not follow it would be early.
CYCLES = 200_000_000


def refused(message):
    return pytest.raises(weftline.InvalidArgumentError, match=message)


def run_scenarios(communicator, framework):
    xp = framework(communicator)
    for scenario in scenarios.ALL:
        scenario(communicator, xp)


def check_numpy(communicator):
    run_scenarios(communicator, frameworks.NumPy)
    rank, x = communicator.rank, np.ones((communicator.size, 3), np.float32)
    communicator.reduce_scatter(x, x[rank])
    communicator.all_gather(x[rank], x)
    assert (x == communicator.size).all()
    with refused("overlap"):
        communicator.all_reduce(x.ravel()[1:], x.ravel()[:-1])
    pair, arrays = weftline.connect_all(2, backend="cuda", timeout=60), [np.float32([1]), np.float32([2])]
    with weftline.Group():
        for each, array in zip(pair, arrays):
            each.all_reduce(array)
    assert arrays == [3, 3]
    with refused("host memory"):
        communicator.register(np.ones(4))
    communicator.barrier()
    if communicator.rank == 0:
        interrupt(lambda: communicator.all_reduce(np.ones(4)))
    else:
        with pytest.raises(weftline.AbortedError):
            communicator.receive(np.ones(4), 0)


def check_torch(communicator):
    import torch

    torch.cuda.set_device(communicator.device)
    size, side, other = communicator.size, torch.cuda.Stream(), torch.cuda.Stream()
    run_scenarios(communicator, frameworks.Torch)
    x, buffer = torch.zeros(1 << 20, device="cuda", dtype=torch.bfloat16), communicator.allocate(8, torch.float32)
    view = torch.from_dlpack(buffer)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        run_scenarios(communicator, frameworks.Torch)
        for value, stream in enumerate([None, other, other.cuda_stream, 2], 1):
            torch.cuda._sleep(CYCLES)
            x.fill_(value)
            communicator.all_reduce(x, stream=stream)
            if stream is not None:
                communicator.synchronize()
            assert (x == value * size).all()

        torch.cuda._sleep(CYCLES)
        view.fill_(2)
        communicator.all_reduce(buffer)
        assert (view == 2 * size).all()
        torch.cuda._sleep(CYCLES)
        view.fill_(5)
        assert np.from_dlpack(buffer, device="cpu").tolist() == np.asarray(buffer).tolist() == [5] * 8
        assert np.array(buffer).flags.writeable and not np.asarray(buffer).flags.writeable

        # The input is dropped while its call is queued, and the allocator would give its memory to the next tensor.
        with torch.cuda.stream(other):
            torch.cuda._sleep(CYCLES)
        communicator.all_reduce(torch.ones_like(x), x, stream=other)
        torch.full_like(x, 9)
        other.synchronize()
        assert (x == size).all()

    pinned = torch.ones(4).pin_memory()
    communicator.all_reduce(pinned)
    assert pinned.tolist() == [size] * 4
    with refused("on cuda:.*runs on cpu"):
        weftline.connect_all(1, backend="host")[0].all_reduce(x)
    assert communicator.register(x).why_staged is None

    graph, out = torch.cuda.CUDAGraph(), torch.empty_like(x)
    with torch.cuda.graph(graph):
        y = x + 1
        communicator.all_reduce(y, out, stream=other)
        torch.cuda.current_stream().wait_stream(other)
        communicator.all_reduce(buffer)
        communicator.barrier()
        with refused("graph"):
            communicator.all_reduce(pinned)
    for value in range(3):
        x.fill_(value)
        view.fill_(value)
        graph.replay()
        communicator.suspend()
        communicator.resume()
        assert (out == (value + 1) * size).all() and (view == value * size).all()

    # Another thread can abort while this one is closing.
    first, _second = weftline.connect_all(2, backend="cuda", device=x.device.index, timeout=60)
    first.receive(out, 1)
    threading.Timer(0.3, first.abort).start()
    with contextlib.suppress(weftline.AbortedError):
        first.close()
    assert out.isnan().all()

    # The call returns although no peer has made it, and Ctrl-C ends the wait for it.
    communicator.barrier()
    if communicator.rank == 0:
        communicator.receive(x, 1)
        interrupt(lambda: communicator.synchronize())
        assert x.isnan().all()
    else:
        communicator.receive(x, 0)
        with pytest.raises(weftline.AbortedError):
            communicator.synchronize()


def check_cupy(communicator):
    import cupy

    cupy.cuda.Device(int(communicator.device.split(":")[1])).use()
    source = 'extern "C" __global__ void spin(long n) { for (long start = clock64(); clock64() - start < n;) {} }'
    spin, size = cupy.RawKernel(source, "spin"), communicator.size
    managed = cupy.ndarray(1000, cupy.float32, cupy.cuda.malloc_managed(4000))
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True):
        with stream:
            run_scenarios(communicator, frameworks.CuPy)
            for x in cupy.zeros(1000, cupy.float32), managed:
                spin((1,), (1,), (np.int64(CYCLES),))
                x.fill(3)
                communicator.all_reduce(x)
                assert (x.get() == 3 * size).all()
    with refused("not contiguous"):
        communicator.all_reduce(x[::2])

    # A buffer is held while its call is queued, and let go with no further call.
    buffer = communicator.allocate(4, cupy.float32)
    cupy.from_dlpack(buffer).fill(1)
    cupy.cuda.Device().synchronize()
    with stream:
        spin((1,), (1,), (np.int64(CYCLES),))
    communicator.all_reduce(buffer, stream=stream)
    assert cupy.from_dlpack(buffer).tolist() == [size] * 4
    alive, deadline = weakref.ref(buffer), time.monotonic() + 30
    del buffer
    while alive() is not None:
        assert time.monotonic() < deadline
        gc.collect()


def check_jax(communicator):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_device", jax.devices("cuda")[int(communicator.device.split(":")[1])])
    run_scenarios(communicator, frameworks.Jax)
    # The input is still being computed when the call is made.
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: x @ x / 2048, x))
    out = communicator.allocate((2048, 2048), jnp.bfloat16)
    for stream in None, 1:
        communicator.all_reduce(slow(jnp.ones((2048, 2048), jnp.bfloat16)), out, stream=stream, factor=stream or 2)
        assert (jnp.from_dlpack(out) == (stream or 2) * communicator.size).all()
    with refused("immutable"):
        communicator.all_reduce(jnp.ones(4))


def check_backlog(communicator):
    """Ctrl-C ends a loop of queued calls that the peer never makes, though they would fill the driver's queue."""
    x = communicator.allocate(4, "float32")
    communicator.barrier()
    if communicator.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        with pytest.raises(KeyboardInterrupt):
            while True:
                communicator.all_reduce(x, stream=1)
    else:
        # If the loop were blocked in the driver, the timeout would come first.
        with pytest.raises(weftline.AbortedError):
            communicator.receive(x, 0)


def check_hold(communicator):
    """Nothing runs on a failed call's output before the program has had the exception, and the GPU works after it."""
    import torch

    def queued(group, wait):
        x = torch.ones(4, device=communicator.device)
        group.all_reduce(x, timeout=0.2)
        end = torch.cuda.current_stream(x.device).record_event()
        while group.report().startswith("the last calls"):
            time.sleep(0.05)
        time.sleep(0.3)
        assert not end.query()
        with pytest.raises(weftline.TimedOutError):
            wait(group)
        assert x.isnan().all()

    def awaited(group):
        x = np.ones(4)
        with pytest.raises(weftline.TimedOutError):
            group.all_reduce(x, timeout=0.2)
        assert np.isnan(x).all()

    waits = [lambda group: group.synchronize(), lambda group: group.status(), lambda group: group.all_reduce(np.ones(4))]
    for case in [awaited, *(functools.partial(queued, wait=wait) for wait in waits)]:
        group = communicator.split(0)
        if communicator.rank == 0:
            case(group)
        communicator.barrier()
        group.abort()
        group.close()


if __name__ == "__main__":
    with weftline.connect(backend="cuda", timeout=60) as communicator:
        globals()[f"check_{sys.argv[1]}"](communicator)
