import frameworks
import numpy as np
import pytest
import scenarios
from jobs import connect_all, on_threads

import weftline

FRAMEWORKS = {"numpy": frameworks.NumPy, "torch": frameworks.Torch, "jax": frameworks.Jax}


@pytest.fixture(scope="module", params=FRAMEWORKS)
def job(request):
    pytest.importorskip(request.param)
    communicators = connect_all(3)
    return communicators, on_threads(communicators, FRAMEWORKS[request.param])


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_operations(job, scenario):
    communicators, xp = job
    on_threads(communicators, lambda communicator: scenario(communicator, xp[communicator.rank]))


def test_views_work_in_place():
    def body(communicator):
        rank, x = communicator.rank, np.ones((2, 3)) * [[1], [2]]
        communicator.reduce_scatter(x, x[rank])
        communicator.all_gather(x[rank], x)
        return x.tolist()

    assert on_threads(connect_all(2), body) == [[[2] * 3, [4] * 3]] * 2


def test_one_thread_drives_all_ranks_in_a_group():
    communicators, arrays = connect_all(2), [np.float32([1]), np.float32([2])]
    with weftline.Group():
        with weftline.Group():
            communicators[0].all_reduce(arrays[0])
        with pytest.raises(KeyError), weftline.Group():
            communicators[0].barrier()
            raise KeyError
        with pytest.raises(weftline.BusyError):
            communicators[0].close()
        assert arrays[0] == 1
        communicators[1].all_reduce(arrays[1])
    assert arrays == [3, 3]


def test_a_refused_call_stops_its_group(alone):
    out = np.zeros(2)
    with pytest.raises(weftline.InvalidArgumentError, match="out of range"), weftline.Group():
        alone.all_reduce(np.ones(2), out)
        alone.send(np.ones(2), 5)
    assert not out.any()
    alone.barrier()


def test_buffers_and_registrations():
    def body(communicator):
        buffer = communicator.allocate((2, 50_000), np.float32)
        assert (buffer.shape, buffer.dtype, buffer.nbytes, buffer.why_staged) == ((2, 50_000), "float32", 400_000, None)
        view = np.asarray(buffer)
        view += communicator.rank + 1
        copy = np.array(buffer)
        communicator.all_reduce(buffer)
        assert view.ctypes.data == np.from_dlpack(buffer).ctypes.data == buffer.address
        assert (copy == communicator.rank + 1).all()

        own = np.ones(1000)
        registration = communicator.register(own)
        assert registration.why_staged and communicator.bind_multicast(registration)
        communicator.all_reduce(own)
        registration.close()
        with pytest.raises(weftline.UnsupportedError):
            communicator.window_at(own)
        communicator.close()
        return view, own

    # The views outlive their buffers and their communicators.
    for view, own in on_threads(connect_all(2), body):
        assert (view == 3).all() and (own == 2).all()


def test_buffers_as_numpy_arrays(alone):
    for shape, dtype in ((), np.bool_), ((0, 3), np.longlong), ((2, 3), np.complex64):
        array = np.asarray(alone.allocate(shape, dtype))
        assert (array.shape, array.dtype, array.any()) == (shape, dtype, False)


def test_bad_arguments_are_refused(alone):
    x, rows = np.ones(4, np.float32), np.ones((4, 2), np.float32)
    handle = alone.experts(2, top_k=1, width=4, max_tokens=2, dtype=np.float32)
    for message, call in {
        "must be sum, prod": lambda: alone.all_reduce(x, op="mean"),
        "`factor` goes with": lambda: alone.all_reduce(x, op="max", factor=2),
        "`x` is float32, but `out` is float64": lambda: alone.all_gather(x, np.ones(4)),
        "int16 cannot be reduced": lambda: alone.all_reduce(np.int16([1])),
        "bool cannot be reduced": lambda: alone.all_reduce(np.array([True])),
        "complex64 cannot be reduced": lambda: alone.all_reduce(np.complex64([1]), op="prod"),
        "the root must give `out`": lambda: alone.gather(x, root=0),
        "both lists of counts": lambda: alone.all_to_all(x, send_counts=[4]),
        "number of seconds": lambda: alone.barrier(timeout=-1),
        "runs on the CPU": lambda: alone.barrier(stream=1234),
        "unknown dtype": lambda: alone.allocate(1, "float"),
        "exceed the address space": lambda: alone.allocate((2**40, 2**40), "int8"),
        "`window` is int8": lambda: alone.put(x, alone.window(16, "int8"), 0),
        "last dimension of `x` is 2": lambda: alone.all_reduce_rmsnorm(rows, x, epsilon=0),
        "fp8 needs `out`": lambda: alone.all_reduce_rmsnorm(x, x.copy(), epsilon=0, scale=1),
        "must be int32 or int64": lambda: handle.dispatch_send(x, np.int8([0])),
        "last dimension of `tokens`": lambda: handle.dispatch_send(rows, np.int32([0, 0])),
        "first needs a dispatch": lambda: handle.combine_send(x),
    }.items():
        with pytest.raises(weftline.InvalidArgumentError, match=message) as refusal:
            call()
        assert refusal.value.rank == 0, message
    alone.status()
