"""Runs a test's ranks, as threads or as processes, and interrupts them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import weftline

OPTIONS = {"backend": "host", "timeout": 60, "scratch": "4M"}


def connect_all(size, **options):
    return weftline.connect_all(size, **OPTIONS | options)


def on_threads(communicators, body):
    """Returns each rank's result. A rank that raises aborts the others, and its exception is the one that shows."""
    raised = []

    def run(communicator):
        try:
            return body(communicator)
        except BaseException as error:
            raised.append(error)
            communicator.abort()

    with ThreadPoolExecutor(len(communicators)) as threads:
        results = list(threads.map(run, communicators))
    if raised:
        raise raised[0]
    return results


def start(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes)


def finish(*processes):
    """Returns each process's output and errors, once all have succeeded."""
    try:
        results = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(map("".join, results))
    return results


def run_program(text):
    return finish(start("-c", textwrap.dedent(text), WEFTLINE_BACKEND="host"))[0]


@contextlib.contextmanager
def alarm(handler):
    """Has the handler called soon, and again and again, so that some call comes during the block's wait."""
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt(call, *arguments):
    """Presses Ctrl-C once during `call`. That must end it, long before the timeout of its ranks would."""

    def press(_number, frame):
        if frame.f_code is call.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.raise_signal(signal.SIGINT)

    # A shell's background jobs start with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline = time.monotonic() + OPTIONS["timeout"] / 2
    try:
        with pytest.raises(KeyboardInterrupt), alarm(press):
            call(*arguments)
        assert time.monotonic() < deadline
    finally:
        signal.signal(signal.SIGINT, previous)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"
