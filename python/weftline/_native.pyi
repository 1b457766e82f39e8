from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal, TypeAlias, final

from typing_extensions import Self, Unpack, disjoint_base

from weftline._types import Array, Options

__all__ = [
    "Buffer",
    "Communicator",
    "Experts",
    "Group",
    "Registration",
    "Window",
    "__version__",
    "connect",
    "connect_all",
    "unique_id",
]

__version__: str

_Operator: TypeAlias = Literal["sum", "prod", "min", "max", "avg"]
_Counts: TypeAlias = Sequence[int] | None
_Blocks: TypeAlias = Sequence[Sequence[int]]
_Shape: TypeAlias = int | Sequence[int]
# A stream of PyTorch, CuPy or cuda.core, or the driver's handle.
_Stream: TypeAlias = object
# A name such as "bfloat16", or any framework's dtype.
_Dtype: TypeAlias = object

def connect(
    *, id: bytes | None = None, rank: int | None = None, size: int | None = None, **options: Unpack[Options]
) -> Communicator: ...
def connect_all(size: int, **options: Unpack[Options]) -> list[Communicator]: ...
def unique_id(*, interface: str | None = None) -> bytes: ...
@final
class Communicator:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def backend(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def network(self) -> str | None: ...

    # Collectives, sends and receives
    def all_reduce(
        self,
        x: Array,
        out: Array | None = None,
        *,
        op: _Operator = "sum",
        factor: float | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def reduce(
        self,
        x: Array,
        out: Array | None = None,
        *,
        root: int,
        op: _Operator = "sum",
        factor: float | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def reduce_scatter(
        self,
        x: Array,
        out: Array,
        *,
        op: _Operator = "sum",
        factor: float | None = None,
        counts: _Counts = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def all_gather(
        self, x: Array, out: Array, *, counts: _Counts = None, stream: _Stream = None, timeout: float | None = None
    ) -> None: ...
    def broadcast(
        self, x: Array, out: Array | None = None, *, root: int, stream: _Stream = None, timeout: float | None = None
    ) -> None: ...
    def gather(
        self,
        x: Array,
        out: Array | None = None,
        *,
        root: int,
        counts: _Counts = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def scatter(
        self,
        x: Array | None,
        out: Array,
        *,
        root: int,
        counts: _Counts = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def all_to_all(
        self,
        x: Array,
        out: Array | None = None,
        *,
        send_counts: _Counts = None,
        receive_counts: _Counts = None,
        send_offsets: _Counts = None,
        receive_offsets: _Counts = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def barrier(self, *, stream: _Stream = None, timeout: float | None = None) -> None: ...
    def send(self, x: Array, peer: int, *, stream: _Stream = None, timeout: float | None = None) -> None: ...
    def receive(self, out: Array, peer: int, *, stream: _Stream = None, timeout: float | None = None) -> None: ...

    # Memory, and one-sided calls
    def allocate(self, shape: _Shape, dtype: _Dtype) -> Buffer: ...
    def register(self, x: Array) -> Registration: ...
    def bind_multicast(self, registration: Registration | None) -> str | None: ...
    def window(self, shape: _Shape, dtype: _Dtype) -> Window: ...
    def window_at(self, x: Array) -> Window: ...
    def put(
        self,
        x: Array,
        window: Window,
        peer: int,
        offset: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def get(
        self,
        out: Array,
        window: Window,
        peer: int,
        offset: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def put_blocks(
        self,
        x: Array,
        window: Window,
        peer: int,
        blocks: _Blocks,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def get_blocks(
        self,
        out: Array,
        window: Window,
        peer: int,
        blocks: _Blocks,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def signal(self, window: Window, peer: int, *, stream: _Stream = None, timeout: float | None = None) -> None: ...
    def wait(self, window: Window, peer: int, *, stream: _Stream = None, timeout: float | None = None) -> None: ...

    # Inference
    def all_reduce_rmsnorm(
        self,
        x: Array,
        weight: Array,
        out: Array | None = None,
        *,
        epsilon: float,
        residual: Array | None = None,
        bias: float = 0.0,
        scale: float | Array | None = None,
        row_scales: Array | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def all_to_all_counted(
        self,
        x: Array,
        out: Array,
        send_counts: Array,
        receive_counts: Array,
        *,
        row: int = 1,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def experts(
        self,
        count: int,
        *,
        top_k: int,
        width: int,
        max_tokens: int,
        dtype: _Dtype,
        fp8: bool = False,
        align: int | None = None,
        rows_per_expert: int | None = None,
        max_rows: int | None = None,
    ) -> Experts: ...

    # New communicators
    def split(self, colour: int | None, key: int = 0) -> Communicator | None: ...
    def shrink(self, excluded: Sequence[int | None] = ()) -> Communicator: ...
    def grow(self, wait: float = 0.0) -> Communicator | None: ...
    def grow_by_id(self, id: bytes, rank: int, size: int) -> Communicator: ...
    def newcomers(self) -> int: ...
    @property
    def parent_ranks(self) -> list[int] | None: ...
    @property
    def original_ranks(self) -> list[int]: ...
    @property
    def admitted(self) -> list[int]: ...

    # State
    def status(self) -> None: ...
    def synchronize(self) -> None: ...
    def report(self) -> str: ...
    def job_status(self) -> dict[str, Any]: ...
    def memory_usage(self) -> dict[str, Any]: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    @property
    def is_suspended(self) -> bool: ...
    def abort(self) -> None: ...
    def leave(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Group:
    def __new__(cls) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@disjoint_base
class Buffer:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def why_staged(self) -> str | None: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Window(Buffer): ...

@final
class Registration:
    @property
    def why_staged(self) -> str | None: ...
    def close(self) -> None: ...

@final
class Experts:
    @property
    def local_experts(self) -> range: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def experts_of(self, rank: int) -> range: ...
    def dispatch(
        self,
        tokens: Array,
        choices: Array,
        rows: Array,
        counts: Array,
        scales: Array | None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def dispatch_send(
        self, tokens: Array, choices: Array, *, stream: _Stream = None, timeout: float | None = None
    ) -> None: ...
    def dispatch_receive(
        self,
        rows: Array,
        counts: Array,
        scales: Array | None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def combine(
        self, rows: Array, weights: Array, out: Array, *, stream: _Stream = None, timeout: float | None = None
    ) -> None: ...
    def combine_send(self, rows: Array, *, stream: _Stream = None, timeout: float | None = None) -> None: ...
    def combine_receive(
        self, weights: Array, out: Array, *, stream: _Stream = None, timeout: float | None = None
    ) -> None: ...
