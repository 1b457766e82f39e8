"""What a process group does besides its calls: where they run, coalescing, and the group's start and end."""

# PyTorch's stubs lack a constructor, and differ from release to release.
# mypy: disable-error-code="call-arg, arg-type, override"

import logging
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from weftline.torch import _exit
from weftline.torch import _plans as plans
from weftline.torch._arguments import device_of, require, unexpanded, untraced
from weftline.torch._cuda import Cuda
from weftline.torch._eager import never_compiled
from weftline.torch._mailbox import Mailbox
from weftline.torch._plans import Plan
from weftline.torch._rendezvous import Rendezvous, poll
from weftline.torch._work import Done, Lane, Pending, Queued, seconds

CPU = torch.device("cpu")
# The seconds for which a failing rank waits for a group's queued calls.
_GRACE = 10.0
_graphs_take_calls_in_flight = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input


def _is_failing() -> bool:
    """Whether the caller is in an `except` or a `finally` block, with an exception that is no successful exit."""
    error = sys.exc_info()[1]
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


@dataclass
class _Batch:
    """The calls between the start and the end of coalescing."""

    plans: list[Plan] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    transfers: list[Pending] = field(default_factory=list)
    # How many more calls end a batch that PyTorch has not announced.
    calls_left: int | None = None


@never_compiled
class Deferred(Done):
    """Work that stands for other works, which may not exist until its batch has been issued."""

    def __init__(self) -> None:
        super().__init__([])
        self.works: list[Done] | None = None

    def _issued(self) -> list[Done]:
        require(self.works is not None, "a coalesced call starts at the end of its batch, and has no result before")
        return self.works or []

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all([work.wait(timeout) for work in self._issued()])

    def is_completed(self) -> bool:
        return self.works is not None and all(work.is_completed() for work in self.works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self.works or [])), None)

    def get_future(self) -> Any:
        futures = [work.get_future() for work in self._issued()]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(lambda all: [t for one in all.value() for t in one.value()])

    def get_future_result(self) -> Any:
        return torch.futures.collect_all([work.get_future_result() for work in self._issued()]).then(self._verdict)


class _Local(threading.local):
    batch: _Batch | None = None
    work: Deferred


class _CpuBackend:
    """A group as its own backend for the CPU. As with Gloo, `batch_isend_irecv` then returns a work for each call."""

    supports_coalescing = False

    def __init__(self, group: "GroupBase") -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class GroupBase(dist.ProcessGroup):
    """PyTorch asks some things of a group's backend for a device. This group is its own backend, for both."""

    supports_coalescing = True
    supports_splitting = True
    supports_time_estimate = False
    options = None

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        """`ranks` holds the global rank of each member, and `rank` is this one's place among them."""
        # Only this constructor makes a group whose Python methods C++ calls.
        super().__init__(rank, len(ranks))
        self._store, self._rank, self._size = store, rank, len(ranks)
        self._name = self._description = ""
        self._rendezvous = Rendezvous(store, rank, ranks, timeout.total_seconds())
        # The timeout of calls, if it is no longer the one with which the communicators were made.
        self._timeout: float | None = None
        self._cpu, self._lane = self._rendezvous.cpu, Lane("weftline-work")
        self._mailbox, self._cuda = Mailbox(self._rendezvous), Cuda(self._rendezvous)
        self._local = _Local()
        self._splits: dict[tuple[int, ...], int] = {}
        _exit.remember(self)

    def _submit(
        self, plan: Plan, outputs: list[Tensor], inputs: Sequence[Tensor], options: Any, writes: bool = True
    ) -> Done:
        """Checks and starts a call. Unless it `writes`, its outputs are only what its work gives back."""
        self._rendezvous.check_process()
        if outputs or inputs:
            untraced()
        if writes:
            unexpanded(outputs)
        return self._start(plan, outputs, inputs, options)

    def _start(self, plan: Plan, outputs: list[Tensor], inputs: Sequence[Tensor], options: Any) -> Done:
        """Runs, queues or coalesces a call. With no options it is asynchronous, as in C++."""
        tensors = [*outputs, *inputs]
        device = device_of(tensors) if tensors else CPU
        # A graph that is given a call in flight waits through a table that only PyTorch's C++ groups keep.
        is_async = options is None or (getattr(options, "asyncOp", True) and not _graphs_take_calls_in_flight())
        # The caller of a blocking call waits for it at once, so it cannot be put off to the end of a batch.
        if is_async and (batch := self._local.batch) is not None:
            batch.plans.append(plan)
            batch.outputs += outputs
            batch.inputs += inputs
            return self._count_in(batch)
        timeout = seconds(getattr(options, "timeout", None)) or self._timeout
        if device != CPU:
            return self._cuda.issue(self._cuda.channel(device), plan, outputs, inputs, is_async, timeout)
        if is_async:
            work = Queued(outputs, self._lane)
            start = self._lane.run if self._lane.is_calling_back() else self._lane.push
            start(lambda: plans.run(plan, self._cpu, 0, timeout), work)
            return work
        self._lane.drain()
        with self._lane.turn:
            plans.run(plan, self._cpu, 0, timeout)
        return Done(outputs)

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        require(self._local.batch is None, "the group is already coalescing calls")
        self._local.batch, self._local.work = _Batch(), Deferred()

    def _end_coalescing(self, device: torch.device | None = None) -> Done:
        batch, self._local.batch = self._local.batch, None
        require(batch is not None, "the group is not coalescing calls")
        assert batch is not None
        works: list[Done] = [*batch.transfers]
        if batch.plans:
            works.append(self._start(plans.together(batch.plans), batch.outputs, batch.inputs, None))
        self._local.work.works, self._local.work.outputs = works, batch.outputs
        # The group must not keep the batch's tensors alive.
        work, self._local.work = self._local.work, Deferred()
        return work

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def _count_in(self, batch: _Batch) -> Done:
        if batch.calls_left is not None:
            batch.calls_left -= 1
            if batch.calls_left == 0:
                return self._end_coalescing()
        return self._local.work

    def _notice_batch(self) -> None:
        """Starts coalescing if the caller is `batch_isend_irecv`.

        Before PyTorch 2.14, that function does not tell a group written in Python that a batch begins. On a GPU its
        sends and receives would then wait for each other, so the batch's length is read from the function's frame.
        """
        frame: Any = sys._getframe(1)
        for _ in range(6):
            if frame is None or self._local.batch is not None:
                return
            if frame.f_code.co_name == "batch_isend_irecv" and frame.f_globals is vars(dist.distributed_c10d):
                self._local.batch = _Batch(calls_left=len(frame.f_locals["p2p_op_list"]))
                self._local.work = Deferred()
            frame = frame.f_back

    def set_timeout(self, timeout: timedelta) -> None:
        require(timeout > timedelta(0), f"the timeout must be positive, not {timeout}")
        self._timeout = self._rendezvous.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Ends the group once its queued collectives have ended. It waits for no other rank's shutdown."""
        if self._rendezvous.is_inherited():
            return
        # A failing rank's queued calls may be waiting for ranks that are waiting for it in other calls.
        if _is_failing() and not self._rendezvous.is_closed and not poll(self._is_idle, _GRACE):
            message = "rank %d is handling an exception, and gives up the calls for which it has waited %gs"
            logging.getLogger("weftline").warning(message, self._rendezvous.ranks[self._rank], _GRACE)
            self._leave()
        self._lane.close()
        self._rendezvous.is_closed = True
        self._mailbox.close()
        try:
            self._cuda.close()
        finally:
            self._cpu.discard()
            _exit.forget(self)

    def abort(self) -> None:
        """Ends the group and its work on this rank. Other ranks get an error if they still need it."""
        if self._rendezvous.is_inherited():
            return
        self._leave()
        self.shutdown()

    def _leave(self) -> None:
        self._rendezvous.is_closed = True
        self._cpu.native.leave()
        self._cuda.leave()

    def _start_no_more_calls(self) -> None:
        """Lets the queued collectives go on, and fails the peers' sends and receives that need this rank."""
        self._mailbox.close()
        if not poll(self._is_idle, 0.1):
            self._rendezvous.announce_exit()

    def _is_idle(self) -> bool:
        """Whether the queued calls have ended. The group queues no more on the CPU from now on."""
        return self._lane.close(0) and self._cuda.is_idle()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "GroupBase | None":
        """A new group of `ranks`, which are ranks of this one. Only they take part in making it."""
        if self._rank not in ranks:
            return None
        for rank in ranks:
            require(0 <= rank < self._size, f"the group has no rank {rank}")
        number = self._splits[tuple(ranks)] = self._splits.get(tuple(ranks), 0) + 1
        store = PrefixStore(f"split-{hash(tuple(ranks))}-{number}", self._store)
        members = [self._rendezvous.ranks[rank] for rank in ranks]
        timeout = timeout or timedelta(seconds=self._rendezvous.timeout)
        group = type(self)(store, ranks.index(self._rank), members, timeout)
        group._name, group._description = group_name or f"{self._name}:split:{ranks}", group_desc or "undefined"
        # PyTorch binds the new group to this one's device. Its sends then need the communicator of all its ranks.
        if self.bound_device_id is not None:
            group.eager_connect_single_device(self.bound_device_id)
        return group

    def eager_connect_single_device(self, device: torch.device) -> None:
        """PyTorch calls this for a group that was given a `device_id`."""
        self.bound_device_id = device
        if device.type == "cuda":
            self._cuda.channel(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def _set_sequence_number_for_group(self) -> None:
        """Every call carries its own signature, so ranks need not agree on a number."""

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def _get_backend(self, device: torch.device) -> Any:
        return _CpuBackend(self) if device.type == "cpu" else self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        # PyTorch 2.16 attaches its flight recorder to a new group that has devices, and fails if no C++ backend stands
        # behind them. It does that before it lists the group.
        return [CPU, torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _has_hooks(self) -> bool:
        return False

    def get_group_store(self) -> Store:
        return self._store

    # C++ calls the methods below, by these names.

    def getBackendName(self) -> str:
        return "weftline"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
