"""The types of arguments."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Protocol, TypedDict


class Array(Protocol):
    """An array of NumPy, PyTorch, CuPy or JAX, a `Buffer`, or anything else that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


class Options(TypedDict, total=False):
    """The keywords of `connect` and `connect_all`. Times are in seconds."""

    backend: str | None
    device: int | None
    net: str | None
    algorithm: str | None
    interface: str | None
    family: str | None
    nics: str | None
    exclude: str | None
    ports: tuple[int, int] | None
    root: str | None
    token: str | None
    timeout: float | None
    silence: float | None
    majority: bool | None
    patient: bool | None
    hold: float | None
    graph_mixing: bool | None
    disable: str | None
    reproducible: bool | None
    scratch: int | str | None
    max_workers: int | None
    model: str | PathLike[str] | None
    trace_folder: str | PathLike[str] | None
    plugins: Sequence[str | PathLike[str]] | None
