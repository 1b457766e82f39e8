"""What DLPack does not say about each framework's arrays and streams.

No framework is imported here: one whose array has been passed is loaded already. A `BufferError` is a refusal.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's numbers for these devices.


class Export(NamedTuple):
    """An array's capsule, and the rest of what a call must know."""

    capsule: object
    # Whether the array may be written although its capsule has no flags.
    is_writable: bool = False
    # The real dtype, if the capsule has the array as bytes.
    dtype: str | None = None
    # The framework's current stream on the array's device.
    stream: int | None = None
    # Whether the framework keeps the memory, once freed, from all but later work on that stream.
    guards_memory: bool = False
    # Tells whether the elements have left the capsule's address, if the framework can move them although they are lent.
    has_moved: Callable[[], bool] | None = None


def export(array: Any, name: str, is_written: bool, own_stream: int | None) -> Export:
    """Borrows the argument `name`. A framework with no current stream makes `own_stream` wait for the elements."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _export_torch(torch, array, is_written)
    if (numpy := sys.modules.get("numpy")) and isinstance(array, numpy.ndarray):
        return _export_numpy(numpy, array, is_written)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        _check_layout(array)
        return Export(array.__dlpack__(stream=-1), True, None, cupy.cuda.get_current_stream(array.device.id).ptr)
    if is_written and (jax := sys.modules.get("jax")) and isinstance(array, jax.Array):
        raise BufferError("JAX's arrays are immutable; give a buffer from `allocate` as the output")
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"`{name}` must be an array with `__dlpack__`, not {type(array).__name__}")

    stream = own_stream if array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED) else None
    try:
        return Export(array.__dlpack__(stream=stream, max_version=(1, 1)))
    except TypeError:  # The producer is older than DLPack 1.
        return Export(array.__dlpack__(stream=stream))


def _export_torch(torch: Any, tensor: Any, is_written: bool) -> Export:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise BufferError("it requires a gradient, which no call records; use `detach()` or `torch.no_grad()`")
    if tensor.is_conj() or tensor.is_neg():
        raise BufferError("it is a conjugate or negative view; use `resolve_conj()` or `resolve_neg()`")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise BufferError("it is a sparse, nested, quantised or meta tensor; pass a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError(f"a {type(tensor).__name__} need not hold its own elements; pass its local tensor")
    storage, end = tensor.untyped_storage(), (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
    if storage.nbytes() < end and tensor.numel() != 0 and tensor.is_contiguous():
        raise BufferError("its storage has been freed or shrunk, as that of a sharded parameter is")
    if is_written and not tensor.is_inference():
        # A backward pass that has saved the old elements then fails, and does not use the new ones.
        torch.autograd.graph.increment_version(tensor)

    # Unlike `__dlpack__`, this works whichever GPU is current. The alias keeps the storage if the tensor gets another.
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    address = storage.data_ptr()

    def has_moved() -> bool:
        return bool(storage.data_ptr() != address or storage.nbytes() < end)

    if not tensor.is_cuda:
        return Export(capsule, True, None, None, False, has_moved)
    stream = torch.cuda.current_stream(tensor.device)
    # A storage that cannot be resized is borrowed, so PyTorch's allocator has no say in its reuse.
    guards_memory = storage.resizable() and torch.cuda.get_allocator_backend() == "native"
    if guards_memory:
        tensor.record_stream(stream)
    return Export(capsule, True, None, stream.cuda_stream, guards_memory, has_moved)


def _check_layout(array: Any) -> None:
    if not array.dtype.isnative:
        raise BufferError("its byte order is not the machine's; convert it with `astype`")
    if not array.flags.c_contiguous:
        raise BufferError("it is not contiguous in C's order; pass a contiguous copy")


class _Bytes:
    """Host memory that `owner` keeps, as an array of bytes. Every version of NumPy takes this, and exports it."""

    def __init__(self, owner: object, address: int, shape: tuple[int, ...], is_writable: bool = True) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, not is_writable), "typestr": "|u1", "shape": shape}


def _export_numpy(numpy: Any, array: Any, is_written: bool) -> Export:
    """Serves what NumPy's own export does not: subclasses, the types of ml_dtypes, and releases before 2.1."""
    if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray):
        raise BufferError("its mask would be ignored; use `filled()`")
    _check_layout(array)
    if is_written and not array.flags.writeable:
        raise BufferError("it is read-only")
    *rows, width = array.shape or (1,)
    memory = _Bytes(array, array.ctypes.data, (*rows, width * array.itemsize))
    return Export(numpy.asarray(memory).__dlpack__(), True, array.dtype.name)


def to_numpy(buffer: Any, owner: object, address: int, is_writable: bool, dtype: Any) -> Any:
    """A buffer's elements at `address`. Unlike `from_dlpack`, this is writable in every version of NumPy."""
    memory = sys.modules["numpy"].asarray(_Bytes(owner, address, (buffer.nbytes,), is_writable))
    array = memory.view(buffer.dtype).reshape(buffer.shape)
    return array if dtype is None else array.astype(dtype, copy=False)


def current_streams(device: int) -> list[int]:
    """The current stream on a GPU of each framework that is in use."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(device).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(device).ptr)
    return streams


def stream_handle(stream: Any) -> int:
    """The driver's handle of a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise TypeError(f"`stream` must be a CUDA stream or its handle, not {stream!r}")
    return handle


def dtype_name(dtype: Any) -> str:
    """The name that NumPy, PyTorch, CuPy and JAX share for a dtype."""
    if dtype is float or dtype is int or dtype is complex:
        return {float: "float64", int: "int64", complex: "complex128"}[dtype]
    if (numpy := sys.modules.get("numpy")) and isinstance(dtype, type) and issubclass(dtype, numpy.generic):
        return str(numpy.dtype(dtype).name)
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
