"""Long all-reduces on the CPU over TCP, on two connections and two threads.

A communicator sends, receives and adds on the calling thread, and over TCP that one core is the limit. Gloo uses two.
"""

import os
from collections.abc import Sequence

import torch

from weftline._errors import AbortedError, Error
from weftline.torch._link import Call, Link
from weftline.torch._native import Communicator
from weftline.torch._plans import NOTHING
from weftline.torch._reductions import TYPES
from weftline.torch._rendezvous import Rendezvous
from weftline.torch._work import Lane, Pending

# The fewest elements that are divided. The first part is never shorter, so that it cannot match an undivided call.
_LONG = 1 << 18
_SIZES = {name: dtype.itemsize for dtype, name in TYPES.items()}


class Stripes:
    """Issues a group's calls on the CPU. All ranks make it together."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._first = rendezvous, rendezvous.cpu
        self._second: Link | None = None
        self._lane = Lane("weftline-stripe")
        self._failure: Error | None = None
        self._divides = self._first.native.network() == "tcp" and self._all_have_two_cores()

    def issue(self, calls: Sequence[Call], stream: int, timeout: float | None) -> None:
        if self._failure is not None:
            raise self._failure
        if self._divides and len(calls) == 1 and calls[0][0] == "all_reduce" and calls[0][3][1] >= _LONG:
            self._divide(calls[0], timeout)
        else:
            self._first.issue(calls, stream, timeout)

    def leave(self) -> None:
        for link in filter(None, (self._first, self._second)):
            link.native.leave()

    def close(self) -> None:
        self._lane.close()
        for link in filter(None, (self._first, self._second)):
            link.discard()

    def _all_have_two_cores(self) -> bool:
        neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
        cores = torch.tensor(len(os.sched_getaffinity(0)), device="cpu")
        cores //= max(int(neighbours), 1) if neighbours.isdecimal() else 1
        side = (cores.data_ptr(), 1)
        self._first.issue([("all_reduce", "i64", "min", side, side, 0, None)])
        return bool(cores >= 2)

    def _divide(self, call: Call, timeout: float | None) -> None:
        name, data_type, operator, (input, count), (output, _), _, _ = call

        def part(start: int, length: int) -> list[Call]:
            offset = start * _SIZES[data_type]
            if length == 0:
                return [("barrier", "u8", "sum", NOTHING, NOTHING, 0, None)]
            return [(name, data_type, operator, (input + offset, length), (output + offset, length), 0, None)]

        def issue_second() -> None:
            if self._second is None:
                rendezvous = self._rendezvous
                members, limit = range(len(rendezvous.ranks)), timeout or rendezvous.timeout
                self._second = rendezvous.connect("cpu-2", members, None, limit, check_first)
            check_first()
            self._second.issue(part(middle, count - middle), 0, timeout)

        def check_first() -> None:
            if self._failure is not None:
                raise AbortedError("the other part has failed")
            self._first.check(Communicator.work_status)

        middle, second = max(count // 128 * 64, _LONG), Pending([])
        self._lane.push(issue_second, second)
        try:
            self._first.issue(part(0, middle), 0, timeout)
            second.wait()
        except BaseException as error:
            if isinstance(error, Error):
                error.args = (f"{error} (in a part of an all-reduce of {count} elements)",)
            self._failure = error if isinstance(error, Error) else AbortedError("an all-reduce was interrupted")
            # The other thread must have let go of the buffers before the caller gets them back.
            if self._second is not None:
                self._second.native.leave()
            second.outlast()
            raise
