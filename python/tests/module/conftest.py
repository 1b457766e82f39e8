import os

import pytest
from jobs import connect_all


@pytest.fixture(scope="module", autouse=True)
def clean_environment():
    """Hides the user's settings, and any launcher's job, from these tests and their children."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("WEFTLINE_", "NCCL_", "SLURM_", "OMPI_", "PMI")) or name in ("RANK", "WORLD_SIZE"):
                patch.delenv(name)
        yield


@pytest.fixture
def alone():
    with connect_all(1)[0] as communicator:
        yield communicator
