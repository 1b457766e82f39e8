"""Joining, failing, regrouping and ending."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from jobs import OPTIONS, connect_all, finish, free_address, on_threads, start

import weftline


def total(communicator):
    x = np.array([1 + communicator.original_ranks[communicator.rank]])
    communicator.all_reduce(x)
    return x.item()


def test_the_example_joins_a_launchers_job():
    example, root = Path(__file__).parents[2] / "examples" / "all_reduce.py", free_address()
    job = {"WEFTLINE_SIZE": 2, "WEFTLINE_ROOT": root, "WEFTLINE_TOKEN": "example"}
    results = finish(*(start(example, WEFTLINE_RANK=rank, **job) for rank in range(2)))
    assert [output for output, _ in results] == [f"rank {rank} of 2: [3. 3. 3. 3.]\n" for rank in range(2)]


def test_options(tmp_path):
    assert weftline.connect(backend="host", net=None).size == 1
    options = {"disable": "shm,p2p", "net": "tcp", "algorithm": "ring", "scratch": 8 << 20, "trace_folder": tmp_path}
    communicators = connect_all(2, **options)
    assert [communicators[0].network, communicators[0].backend, communicators[0].device] == ["tcp", "host", "cpu"]
    assert on_threads(communicators, total) == [3, 3]

    for name in weftline.Options.__annotations__:
        with pytest.raises((TypeError, ValueError), match=f"`{name}`: (?!there is none)"):
            weftline.connect(**{name: object()})
    with pytest.raises(TypeError, match="`timeut`: there is none"):
        weftline.connect(timeut=1)
    for message, bad in {"unknown backend": {"backend": "tpu"}, "go together": {"rank": 0}}.items():
        with pytest.raises(weftline.InvalidArgumentError, match=message):
            weftline.connect(**bad)


def test_a_failure_names_the_rank_and_pickles():
    def body(communicator):
        if communicator.rank == 1:
            return communicator.close()
        x = np.ones(3)
        with communicator:
            with pytest.raises(weftline.PeerLostError, match="rank 1") as lost:
                communicator.all_reduce(x)
            assert np.isnan(x).all() and "rank 1" in communicator.report()
            with pytest.raises(weftline.PeerLostError):
                communicator.status()
            smaller = communicator.shrink([lost.value.peer, None])
        copy = pickle.loads(pickle.dumps(lost.value))
        assert (type(copy), str(copy), copy.rank, copy.peer) == (lost.type, str(lost.value), lost.value.rank, 1)
        assert copy.rank in (0, 2)
        return smaller.parent_ranks, total(smaller)

    assert on_threads(connect_all(3), body) == [([0, 2], 4), None, ([0, 2], 4)]


def test_mismatches_timeouts_and_aborts():
    with pytest.raises(weftline.MismatchError):
        on_threads(connect_all(2), lambda communicator: communicator.all_reduce(np.ones(1 + communicator.rank)))

    first, _second = connect_all(2)
    with pytest.raises(weftline.TimedOutError) as late:
        first.barrier(timeout=0.05)
    assert (late.value.rank, late.value.peer) == (0, 1)

    # This thread can go on only because the waiting one has released the GIL.
    first, second = connect_all(2)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(first.receive, np.ones(1), 1, timeout=float("inf"))
        while second.job_status()["ranks"][0]["waiting_for"] != [1]:
            assert not waiting.done()
        with pytest.raises(weftline.BusyError):
            first.barrier()
        second.abort()
        assert isinstance(waiting.exception(), weftline.AbortedError) and waiting.exception().rank == 1


def test_closing():
    # This communicator is dropped while the exception is under way.
    with pytest.raises(ZeroDivisionError):
        print(connect_all(1), 1 / 0)

    first, second = connect_all(2)
    with pytest.raises(KeyError), first:
        raise KeyError
    with pytest.raises(weftline.InvalidArgumentError, match="closed"):
        first.barrier()
    first.close()
    with pytest.raises(weftline.PeerLostError):
        second.barrier()

    first, second = connect_all(2)
    first.abort()
    while second.job_status()["ranks"][1]["state"] != "failed":
        pass
    with pytest.raises(weftline.AbortedError):
        second.close()
    first.close()


def test_closing_while_another_thread_asks():
    def watch(communicator):
        with pytest.raises(weftline.InvalidArgumentError, match="closed"):
            while True:
                communicator.report()
                asking.set()

    with ThreadPoolExecutor() as threads:
        for _ in range(10):
            communicator, asking = connect_all(1)[0], threading.Event()
            watching = threads.submit(watch, communicator)
            # An exception closes it in any case, which ends the thread.
            with communicator:
                asking.wait()
                communicator.close()
            watching.result()

    with connect_all(1)[0] as communicator, weftline.Group():
        communicator.barrier()
        with pytest.raises(weftline.BusyError):
            communicator.close()


def test_splitting_and_suspending():
    def body(communicator):
        rank = communicator.rank
        pair = communicator.split(None if rank == 1 else 0, key=-rank)
        communicator.suspend()
        assert communicator.is_suspended and communicator.memory_usage()["is_suspended"]
        with pytest.raises(weftline.Error, match="suspended"):
            communicator.barrier()
        communicator.resume()
        return total(communicator), pair and (pair.rank, total(pair))

    assert on_threads(connect_all(3), body) == [(6, (1, 4)), (6, None), (6, (0, 4))]


def test_growing():
    at_root = OPTIONS | {"root": free_address(), "token": "growing"}
    first = weftline.connect(rank=0, size=1, **at_root)
    assert first.newcomers() == 0 and first.grow() is None
    with ThreadPoolExecutor() as threads:
        newcomer = threads.submit(weftline.connect, rank=1, size=2, **at_root)
        two = [first.grow(wait=60), newcomer.result()]
        assert two[0].admitted == [1]
        job = weftline.unique_id(interface="lo")
        newcomer = threads.submit(weftline.connect, id=job, rank=2, size=3, **OPTIONS)
        three = on_threads(two, lambda communicator: communicator.grow_by_id(job, communicator.rank, 3))
        assert on_threads([*three, newcomer.result()], total) == [6] * 3
