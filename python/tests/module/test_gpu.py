import importlib.util
from pathlib import Path

import pytest
from jobs import finish, free_address, start

import weftline

NEEDS = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "jax": "jax", "backlog": "numpy", "hold": "torch"}


@pytest.mark.parametrize("check", NEEDS)
def test_on_a_gpu(check):
    if importlib.util.find_spec(NEEDS[check]) is None:
        pytest.skip(f"{NEEDS[check]} is not installed")
    try:
        weftline.connect(backend="cuda").close()
    except weftline.UnsupportedError as error:
        pytest.skip(str(error))
    job = {"WEFTLINE_SIZE": 2, "WEFTLINE_ROOT": free_address(), "WEFTLINE_TOKEN": "gpu"}
    job["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    program = Path(__file__).with_name("gpu_rank.py")
    finish(*(start(program, check, WEFTLINE_RANK=rank, WEFTLINE_LOCAL_RANK=rank, **job) for rank in range(2)))
