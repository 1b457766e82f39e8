"""The collectives that move data, as plans.

A plan is a generator. It prepares its buffers, yields the calls to issue, and then puts the results in place. So one
piece of code serves blocking, asynchronous and coalesced calls, on any device. Arguments have been checked before.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from weftline.torch._link import Call, Link, Side

Plan = Iterator[list[Call]]

NOTHING: Side = (0, 0)


def run(plan: Plan, link: Link, stream: int, timeout: float | None) -> None:
    # Only this mode lets any thread write both parameters and tensors that were made for inference.
    with torch.inference_mode():
        for calls in plan:
            link.issue(calls, stream, timeout)


def together(plans: Sequence[Plan]) -> Plan:
    """Issues the first calls of all plans as one group, then the second, and so on."""
    while calls := [call for plan in plans for call in next(plan, [])]:
        yield calls


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg().contiguous()


def writable(tensor: Tensor) -> Tensor:
    """The tensor, or else a buffer from which `deliver` will copy to it."""
    return tensor if is_plain(tensor) else tensor.new_empty(tensor.shape)


def deliver(buffer: Tensor, tensor: Tensor) -> None:
    if buffer is not tensor:
        tensor.copy_(buffer.view(tensor.shape))


def apart(source: Tensor, target: Tensor, in_place: int | None = None) -> Tensor:
    """The source, or a copy if it overlaps the target. It may start `in_place` bytes after the target does."""
    distance = source.data_ptr() - target.data_ptr()
    return source.clone() if -source.nbytes < distance < target.nbytes and distance != in_place else source


def joined(tensors: Sequence[Tensor]) -> Tensor:
    # Autocast leaves a call with `out` alone.
    return torch.cat([tensor.reshape(-1) for tensor in tensors], out=room_for(tensors))


def room_for(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))


def distribute(buffer: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, tensor in zip(torch.split(buffer, [tensor.numel() for tensor in tensors]), tensors):
        deliver(part, tensor)


def unless_even(counts: list[int]) -> list[int] | None:
    return None if min(counts) == max(counts) else counts


def move(
    name: str, input: Tensor | None, output: Tensor | None, peer: int = 0, counts: list[int] | None = None
) -> Call:
    """A call that moves bytes, and so serves every dtype."""
    source, target = (NOTHING if side is None else (side.data_ptr(), side.nbytes) for side in (input, output))
    return (name, "u8", "sum", source, target, peer, counts)


def barrier() -> Plan:
    yield [move("barrier", None, None)]


def broadcast(tensor: Tensor, root: int, is_root: bool) -> Plan:
    buffer = readable(tensor) if is_root else writable(tensor)
    yield [move("broadcast", buffer, buffer, root)]
    if not is_root:
        deliver(buffer, tensor)


def all_gather_single(output: Tensor, input: Tensor, rank: int) -> Plan:
    target = writable(output)
    source = apart(readable(input), target, rank * input.nbytes)
    yield [move("all_gather", source, target)]
    deliver(target, output)


def all_to_all_single(output: Tensor, input: Tensor, counts: list[int] | None) -> Plan:
    """The counts are in bytes."""
    target = writable(output)
    source = apart(readable(input), target)
    yield [move("all_to_all", source, target, counts=counts)]
    deliver(target, output)


def all_gather(outputs: Sequence[Tensor], input: Tensor) -> Plan:
    source, target = readable(input), room_for(outputs)
    yield [move("all_gather", source, target, counts=unless_even([output.nbytes for output in outputs]))]
    distribute(target, outputs)


def all_to_all(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Plan:
    source, target = joined(inputs), room_for(outputs)
    yield [move("all_to_all", source, target, counts=[tensor.nbytes for tensor in (*inputs, *outputs)])]
    distribute(target, outputs)


def gather(outputs: Sequence[Tensor], input: Tensor, root: int) -> Plan:
    """Only the root has outputs."""
    source, target = readable(input), room_for(outputs) if outputs else None
    yield [move("gather", source, target, root)]
    if target is not None:
        distribute(target, outputs)


def scatter(output: Tensor, inputs: Sequence[Tensor], root: int) -> Plan:
    """Only the root has inputs."""
    source, target = joined(inputs) if inputs else None, writable(output)
    yield [move("scatter", source, target, root)]
    deliver(target, output)


def send(tensor: Tensor, peer: int) -> Plan:
    source = readable(tensor)
    yield [move("send", source, None, peer)]


def receive(tensor: Tensor, peer: int) -> Plan:
    target = writable(tensor)
    yield [move("receive", None, target, peer)]
    deliver(target, tensor)
