"""Signals, logs, forks, imports and exits."""

import contextlib
import logging
import queue
import threading
import weakref

import numpy as np
import pytest
from jobs import OPTIONS, alarm, connect_all, free_address, interrupt, run_program

import weftline


WAITS = {
    "all_reduce": lambda communicator: communicator.all_reduce(np.ones(4)),
    "split": lambda communicator: communicator.split(0),
    "shrink": lambda communicator: communicator.shrink(),
    "window": lambda communicator: communicator.window(4, "int8"),
    "experts": lambda communicator: communicator.experts(2, top_k=1, width=4, max_tokens=1, dtype="float32"),
    "suspend": lambda communicator: communicator.suspend(),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts(name):
    first, second = connect_all(2)
    interrupt(WAITS[name], first)
    for call in first.status, lambda: second.receive(np.ones(1), 0):
        with pytest.raises(weftline.AbortedError):
            call()


@pytest.mark.parametrize("options", [{}, {"disable": "shm,p2p", "net": "tcp"}], ids=["shared memory", "tcp"])
def test_no_peer_writes_after_ctrl_c(options):
    first, second = connect_all(2, **options)
    out = np.zeros(1 << 18)
    interrupt(lambda: first.receive(out, 1))
    out[:] = 5
    with contextlib.suppress(weftline.AbortedError):
        second.send(np.ones(1 << 18), 0)
    assert (out == 5).all()


def test_ctrl_c_interrupts_joining():
    at_root = OPTIONS | {"root": free_address(), "token": "interrupted"}
    interrupt(lambda: weftline.connect(rank=0, size=2, **at_root))
    interrupt(lambda: weftline.connect(rank=1, size=2, **at_root))
    for rank in range(2):
        interrupt(
            lambda rank=rank: weftline.connect(id=weftline.unique_id(interface="lo"), rank=rank, size=2, **OPTIONS)
        )
    # Nothing of the interrupted ranks is left at the address.
    alone = weftline.connect(rank=0, size=1, **at_root)
    interrupt(lambda: alone.grow(wait=60))


def test_a_handler_that_returns_lets_the_call_go_on():
    first, second = connect_all(2)
    x, y, late = np.ones(1), np.ones(1), []

    def handler(_number, frame):
        if not late and frame.f_code.co_name == "test_a_handler_that_returns_lets_the_call_go_on":
            with pytest.raises(weftline.BusyError, match="signal handler"):
                first.barrier()
            first.status()
            late.append(threading.Thread(target=second.all_reduce, args=[y]))
            late[0].start()

    with alarm(handler):
        first.all_reduce(x)
    late[0].join()
    assert x == y == 2


def test_a_windows_last_view_lets_go_of_its_array(alone):
    x = np.ones(4)
    view, alive = np.from_dlpack(alone.window_at(x)), weakref.ref(x)
    del x
    assert alive() is not None
    del view
    assert alive() is None


def test_logs_reach_logging():
    records, logger = queue.Queue(), logging.getLogger("weftline")
    handler = logging.Handler()
    handler.emit = records.put
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        first, _second = connect_all(2, timeout=2, patient=True)
        # Records of earlier tests may still be on their way.
        while not (record := records.get(timeout=60)).getMessage().startswith("connected rank=1 size=2"):
            pass
        assert record.levelno == logging.DEBUG

        # A thread of the library warns of the late rank, while the caller is still waiting.
        waiting = threading.Thread(target=pytest.raises, args=[weftline.AbortedError, first.barrier])
        waiting.start()
        while (record := records.get(timeout=60)).levelno != logging.WARNING:
            pass
        first.abort()
        waiting.join()
        assert "rank 1" in record.getMessage()
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)


def test_a_failure_that_nobody_has_seen_shows_at_exit():
    _, errors = run_program("""
        import weftline

        first, second = weftline.connect_all(2, scratch="4M")
        first.abort()
        while second.job_status()["ranks"][1]["state"] != "failed":
            pass
    """)
    assert errors.count("a failure that no call has raised: on rank 0: the communicator was aborted") == 1


def test_importing_forking_and_exiting():
    output, errors = run_program("""
        import os, signal, sys, threading, warnings
        import weftline

        assert not {"numpy", "torch", "cupy", "jax"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 1

        import logging
        logging.basicConfig(level="DEBUG", stream=sys.stdout, format="%(message)s")
        warnings.simplefilter("ignore", DeprecationWarning)
        first, second = weftline.connect_all(2, scratch="4M")
        buffer = first.allocate(4, "float32")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            try:
                first.barrier()
            except weftline.InvalidArgumentError as error:
                print(error)
            with first, weftline.connect() as own:
                own.barrier()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        with weftline.Group():
            first.all_reduce(buffer)
            second.all_reduce(second.allocate(4, "float32"))

        # The interpreter exits while one thread waits in a call, and another keeps making logs.
        def churn():
            while True:
                weftline.connect(scratch="1M").close()

        threading.Thread(target=first.barrier, daemon=True).start()
        threading.Thread(target=churn, daemon=True).start()
        weftline.connect_all(3, scratch="4M")
    """)
    assert "cannot be used in a forked child" in output and errors == ""
    assert output.count("size=3") == 3 and "size=1" in output
