"""Runs a script's jobs. Ranks are forks of one process, since importing PyTorch takes longer than most jobs."""

import multiprocessing
import os
import signal
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist


def run(job, size, *arguments, backend="weftline", timeout=120, killed=(), **options):
    """Calls `job(rank, size, *arguments)` on each rank of a new group. The ranks in `killed` must die by SIGKILL."""

    def rank_main(rank, folder):
        os.environ["JOB_FOLDER"] = folder
        torch.set_num_threads(1)
        store = dist.FileStore(f"{folder}/store", -1)
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit, **options)
        job(rank, size, *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=rank_main, args=(rank, folder)) for rank in range(size)]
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
