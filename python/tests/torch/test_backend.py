"""Runs the jobs in this folder. They find the backend by its entry points, so the package must be installed."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch.distributed", reason="PyTorch is not installed")


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("WEFTLINE_", "NCCL_"))}
        own = {"WEFTLINE_IFACE": "lo", "GLOO_SOCKET_IFNAME": "lo", "XDG_CONFIG_HOME": str(tmp_path)}
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=Path(__file__).parent,
            env=clean | own | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as job:
            try:
                output, _ = job.communicate(timeout=300)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
        assert job.returncode == 0, output
        return output

    return run


# With one rank to a host, two cores are enough for long calls to be divided between two threads.
TCP = {"WEFTLINE_DISABLE": "shm,p2p", "WEFTLINE_NET": "tcp", "LOCAL_WORLD_SIZE": "1"}
EITHER_WAY = pytest.mark.parametrize("variables", [{}, TCP], ids=["shared_memory", "tcp"])


@EITHER_WAY
def test_every_call(python, variables):
    assert "ok calls" in python("calls.py", **variables)


def test_training_with_detailed_debugging(python):
    styles = ["ddp", "fsdp2", "tensor_parallel", "pipeline", "checkpoints"]
    assert "ok training" in python("training.py", "--ranks", "4", *styles, TORCH_DISTRIBUTED_DEBUG="DETAIL")


@EITHER_WAY
def test_failures(python, variables):
    assert "ok ctrl_c_ends_a_wait" in python("failures.py", **variables)


def test_torchrun_restarts_and_exit(python):
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--max-restarts=1"]
    output = python("-m", "torch.distributed.run", *options, "--nproc-per-node=2", "restarts.py")
    assert "the first attempt fails" in output and "the sum is 4.0" in output


@pytest.mark.slow
def test_common_ways_to_train_against_gloo(python):
    assert "ok habits" in python("habits.py")


@pytest.mark.slow
def test_training_and_compiling(python):
    assert "ok compiled" in python("training.py", "--ranks", "3")
