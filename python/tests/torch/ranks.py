"""Starts the ranks of a script's jobs, and has the assertions that they share."""

import multiprocessing
import os
import signal
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

# All ranks share the first GPU if the command line says "cuda".
DEVICE = torch.device("cuda", 0) if {"cuda", "--device=cuda"} & {*sys.argv} else torch.device("cpu")


def rank_main(rank, folder, job, size, arguments, backend, options):
    os.environ["JOB_FOLDER"] = folder
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store", -1), timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, **options)
    job(rank, size, *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def run(job, size, *arguments, backend="weftline", killed=(), **options):
    """Calls `job(rank, size, *arguments)` on each rank of a new group. The ranks in `killed` must die by SIGKILL."""
    with tempfile.TemporaryDirectory() as folder:
        # A fork saves importing PyTorch, which takes longer than most jobs. CUDA does not survive one.
        context = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "fork")
        shared = (folder, job, size, arguments, backend, options)
        processes = [context.Process(target=rank_main, args=(rank, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    codes = [process.exitcode for process in processes]
    if codes != [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]:
        sys.exit(f"FAILED {job.__name__}: the ranks ended with {codes}")
    print(f"ok {job.__name__}", flush=True)


class raises:
    """Like `pytest.raises`, for machines without pytest. The exception is in `error`."""

    def __init__(self, kind, text=""):
        self.kind, self.text = kind, text

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        assert error is not None, f"no {self.kind.__name__} was raised"
        self.error = error
        return isinstance(error, self.kind) and self.text in str(error)


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), torch.as_tensor(expected).to("cpu", actual.dtype), rtol=0, atol=0)
