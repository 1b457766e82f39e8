"""The plans of the collectives that reduce, for every dtype and operator of PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from weftline._errors import InvalidArgumentError
from weftline.torch import _plans as plans
from weftline.torch._link import Side
from weftline.torch._plans import Plan

# The dtypes and the operators that Weftline has too.
TYPES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
OPERATORS: dict[object, str] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}

_ON_BOOLS = {"SUM": "max", "MAX": "max", "BOR": "max", "PRODUCT": "min", "MIN": "min", "BAND": "min"}
_BITWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "BAND": Tensor.bitwise_and_,
    "BOR": Tensor.bitwise_or_,
    "BXOR": Tensor.bitwise_xor_,
}
_WIDER = {torch.bool: torch.uint8, torch.int16: torch.int32, torch.uint16: torch.int32}
# The most bytes that a bitwise reduction gathers at a time.
_MOST_GATHERED = 64 << 20


class Reduction:
    """How one rank reduces tensors of one dtype. Making it refuses an operator that the dtype does not have."""

    def __init__(self, op: Any, dtype: torch.dtype, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        name = op.op.name
        self._factor = op.__getstate__()[1] if name == "PREMUL_SUM" else None
        self._dtype = _WIDER.get(dtype, dtype)
        self._type = TYPES.get(dtype.to_real() if dtype.is_complex else self._dtype, "")
        self._operator = _ON_BOOLS.get(name, "") if dtype == torch.bool else OPERATORS.get(op.op, "")
        is_integral = not (dtype.is_floating_point or dtype.is_complex)
        if self._factor is not None and not is_integral:
            self._operator = "sum"
        self._fold = _BITWISE.get(name) if is_integral and not self._operator else None
        is_known = self._type and (self._operator or self._fold)
        if not is_known or (dtype.is_complex and self._operator not in ("sum", "avg")):
            raise InvalidArgumentError(f"ReduceOp.{name} does not apply to {dtype}")

    def all_reduce(self, tensor: Tensor) -> Plan:
        return self._reduce("all_reduce", tensor, tensor)

    def reduce(self, tensor: Tensor, root: int) -> Plan:
        return self._reduce("reduce", tensor if root == self._rank else None, tensor, root)

    def reduce_scatter_single(self, output: Tensor, input: Tensor) -> Plan:
        return self._reduce("reduce_scatter", output, input, counts=[output.numel()] * self._size)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor]) -> Plan:
        counts = [input.numel() for input in inputs]
        yield from self._reduce("reduce_scatter", output, plans.joined(inputs), counts=counts)

    def _reduce(
        self, name: str, output: Tensor | None, input: Tensor, root: int = 0, counts: list[int] | None = None
    ) -> Plan:
        if self._fold is not None:
            total = input.new_empty(input.numel())
            yield from self._fold_bits(self._fold, total, plans.readable(input))
            if output is not None:
                plans.deliver(torch.split(total, counts)[self._rank] if counts else total, output)
            return
        source = plans.readable(input).to(self._dtype)
        if isinstance(self._factor, Tensor):
            if self._factor.is_cuda:
                # The caller may free the factor while an asynchronous call is still queued.
                self._factor.record_stream(torch.cuda.current_stream(self._factor.device))
            source = source * self._factor.to(source.device, source.dtype).reshape(())
        elif self._factor is not None:
            source = source * self._factor
        if output is None:
            target = None
        elif output.dtype == self._dtype and plans.is_plain(output):
            target = output
        else:
            target = source if output is input else source.new_empty(output.shape)
        if target is not None and counts:
            source = plans.apart(source, target, -sum(counts[: self._rank]) * source.element_size())
        # A complex number is reduced as its two parts.
        parts = 2 if source.is_complex() else 1

        def side(tensor: Tensor | None) -> Side:
            return plans.NOTHING if tensor is None else (tensor.data_ptr(), tensor.numel() * parts)

        uneven = plans.unless_even([count * parts for count in counts]) if counts else None
        yield [(name, self._type, self._operator, side(source), side(target), root, uneven)]
        if output is not None and target is not None:
            plans.deliver(target, output)

    def _fold_bits(self, fold: Callable[[Tensor, Tensor], Tensor], total: Tensor, input: Tensor) -> Plan:
        """Weftline has no bitwise operators, so every rank gathers the inputs and combines them itself."""
        step = max(_MOST_GATHERED // self._size // input.element_size(), 1)
        for result, part in zip(torch.split(total, step), torch.split(input.view(-1), step)):
            rows = part.new_empty(self._size, part.numel())
            yield [plans.move("all_gather", part, rows)]
            if part.numel():
                for row in rows[1:]:
                    fold(rows[0].view(torch.uint8), row.view(torch.uint8))
                result.copy_(rows[0])


def sparse_sum(tensor: Tensor, size: int) -> Plan:
    """The all-reduce of a sparse tensor, which gathers every rank's entries and adds those with the same index."""
    own = tensor.coalesce()
    indices, values = own.indices().t().contiguous(), own.values().contiguous()
    layout = torch.tensor([len(values), own.sparse_dim(), hash(tuple(own.shape))], device=tensor.device)
    layouts = layout.new_empty(size, 3)
    yield [plans.move("all_gather", layout, layouts)]
    if not (layouts[:, 1:] == layout[1:]).all():
        raise InvalidArgumentError("the ranks' sparse tensors differ in shape")
    entries = layouts[:, 0].tolist()
    all_indices, all_values = (part.new_empty(sum(entries), *part.shape[1:]) for part in (indices, values))
    yield [
        plans.move("all_gather", part, whole, counts=[share.nbytes for share in torch.split(whole, entries)])
        for part, whole in ((indices, all_indices), (values, all_values))
    ]
    # The tensor takes over the sum's indices and values, which must then be fit for autograd.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        total = torch.sparse_coo_tensor(all_indices.t().clone(), all_values.clone(), own.shape, check_invariants=False)
        tensor.copy_(total.coalesce())
