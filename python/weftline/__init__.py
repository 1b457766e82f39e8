"""Collectives for CPUs and accelerators that never hang, and name the cause when they fail.

`connect` joins a job, and gives the `Communicator` whose methods are the operations.
"""

from weftline._errors import (
    AbortedError,
    BusyError,
    Error,
    ExhaustedError,
    InvalidArgumentError,
    MismatchError,
    NetworkError,
    PeerLostError,
    SystemCallError,
    TimedOutError,
    UnsupportedError,
)
from weftline._native import (
    Buffer,
    Communicator,
    Experts,
    Group,
    Registration,
    Window,
    __version__,
    connect,
    connect_all,
    unique_id,
)
from weftline._types import Array, Options

__all__ = [
    "AbortedError",
    "Array",
    "Buffer",
    "BusyError",
    "Communicator",
    "Error",
    "ExhaustedError",
    "Experts",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "NetworkError",
    "Options",
    "PeerLostError",
    "Registration",
    "SystemCallError",
    "TimedOutError",
    "UnsupportedError",
    "Window",
    "__version__",
    "connect",
    "connect_all",
    "unique_id",
]
