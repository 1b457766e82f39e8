"""Checks of a call's arguments. They run on the caller's thread, before anything is written or queued."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from weftline._errors import InvalidArgumentError, UnsupportedError

T = TypeVar("T")

_C: Any = torch._C
_PROXY, _PRE_DISPATCH = _C._TorchDispatchModeKey.PROXY, _C.DispatchKey.PreDispatch


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgumentError(message)


def dense(tensor: Tensor) -> Tensor:
    """The tensor, if it has memory of its own that can be read."""
    if type(tensor) is not Tensor:
        # The result of a functional collective wraps a tensor, which must be waited for.
        if hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise InvalidArgumentError(f"a {type(tensor).__name__} has no memory of its own; pass its local tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgumentError("the call takes dense tensors, and not sparse, nested or quantised ones")
    return stored(tensor)


def stored(tensor: Tensor) -> Tensor:
    """The strided tensor, if its storage reaches to its last element."""
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + extent) * tensor.itemsize and tensor.numel():
        raise InvalidArgumentError("the tensor's storage has been freed or shrunk, as that of a sharded parameter is")
    return tensor


def unexpanded(outputs: Sequence[Tensor]) -> None:
    """An expanded tensor has one place for many elements, and so no room for a result."""
    for output in outputs:
        if output.layout is torch.strided and not output.is_contiguous():
            is_expanded = any(length > 1 and stride == 0 for length, stride in zip(output.shape, output.stride()))
            require(not is_expanded, "an expanded tensor cannot hold the call's result; use `contiguous()`")


def untraced() -> None:
    """A tracer, such as `make_fx`, sees only PyTorch's own operators, so its graph would lack the call."""
    # Each of these is the thread's own, unlike `get_proxy_mode`.
    if _C._is_tracing() or _C._get_dispatch_mode(_PROXY) or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        raise UnsupportedError("a tracer cannot record this call; use torch.distributed._functional_collectives")


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise InvalidArgumentError(f"the call takes one tensor or list from each rank, not {len(items)}")
    return items[0]


def one(tensors: Sequence[Tensor]) -> Tensor:
    return dense(only(tensors))


def per_rank(tensors: Sequence[Tensor], size: int, like: Tensor, equal: Sequence[int]) -> list[Tensor]:
    """A tensor for each rank, with the dtype of `like`. Those of the ranks in `equal` also have its length."""
    require(len(tensors) == size, f"the list has {len(tensors)} tensors, but the group has {size} ranks")
    for tensor in tensors:
        same_dtype(tensor, like)
    for rank in equal:
        count = tensors[rank].numel()
        require(count == like.numel(), f"tensor {rank} of the list has {count} elements, not {like.numel()}")
    return [dense(tensor) for tensor in tensors]


def same_dtype(first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype:
        raise InvalidArgumentError(f"the tensors must have one dtype, not {first.dtype} and {second.dtype}")


def whole_and_part(whole: Tensor, part: Tensor, size: int) -> None:
    same_dtype(whole, part)
    if whole.numel() != part.numel() * size:
        raise InvalidArgumentError(f"{whole.numel()} elements are not {size} ranks' parts of {part.numel()} each")


def bytes_per_rank(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The sizes of the parts of an all-to-all, which have so many `rows` or else are equal."""
    total = tensor.size(0) if tensor.dim() else 1
    if not rows:
        require(total % size == 0, f"{total} rows cannot be divided evenly among {size} ranks")
        rows = [total // size] * size
    require(len(rows) == size, f"there are {len(rows)} split sizes, but the group has {size} ranks")
    require(min(rows) >= 0 and sum(rows) == total, f"the split sizes {rows} do not divide the tensor's {total} rows")
    return [count * (tensor.nbytes // max(total, 1)) for count in rows]


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        raise InvalidArgumentError(f"the tensors must be on one device, not on {sorted(map(str, devices))}")
    device = devices.pop()
    if device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"the backend takes CPU and CUDA tensors, not those on {device}")
    return device
