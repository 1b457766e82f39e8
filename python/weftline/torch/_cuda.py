"""Calls on CUDA tensors, with the stream rules of PyTorch's NCCL backend."""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from weftline._errors import Error, InvalidArgumentError, TimedOutError, UnsupportedError
from weftline.torch import _plans as plans
from weftline.torch._eager import never_compiled
from weftline.torch._link import Link
from weftline.torch._native import Communicator
from weftline.torch._rendezvous import Rendezvous, poll
from weftline.torch._work import Done, seconds

_cuda: Any = torch.cuda


def _is_capturing(device: torch.device) -> bool:
    # PyTorch asks about the thread's current device, which is GPU 0 unless the program has set it on this thread.
    with _cuda.device(device):
        return bool(_cuda.is_current_stream_capturing())


class _Channel:
    """A CUDA communicator, and the stream for its asynchronous calls."""

    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        self.stream = _cuda.Stream(device)
        # The end of each asynchronous call with its tensors, which the allocator must not reuse before then.
        self.in_flight: deque[tuple[Any, list[Tensor]]] = deque()
        # The end of the latest call outside a graph. A communicator's calls end in order.
        self.last_end: Any = None
        self.has_shown_failure = False

    def check(self) -> None:
        try:
            self.link.check(Communicator.work_status)
        except Error:
            self.has_shown_failure = True
            raise

    def is_idle(self) -> bool:
        try:
            self.link.check(Communicator.work_status)
        except Error:
            return True
        return self.last_end is None or bool(self.last_end.query())

    def outlast(self, end: Any, timeout: float | None) -> None:
        """Blocks until the event has passed. A failed call holds its stream, so this must poll to see the failure."""

        def has_passed() -> bool:
            self.check()
            return bool(end.query())

        if not poll(has_passed, float("inf") if timeout is None else timeout, shortest_pause=0.00002):
            raise TimedOutError(f"the work has not ended within {timeout:g}s, and goes on")
        self.check()


@never_compiled
class Enqueued(Done):
    """A call on a stream. Waiting makes the current stream wait, and blocks the thread only if given a timeout."""

    def __init__(self, outputs: list[Tensor], channel: _Channel, end: Any, held: list[Tensor], blocks: bool) -> None:
        super().__init__(outputs)
        self._channel, self._end, self._held, self._blocks = channel, end, held, blocks

    def synchronize(self) -> None:
        _cuda.current_stream(self._channel.device).wait_event(self._end)
        self._held.clear()

    block_current_stream = synchronize

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self.synchronize()
        finally:
            self._channel.check()
        limit = seconds(timeout)
        if (self._blocks or limit is not None) and not _is_capturing(self._channel.device):
            self._channel.outlast(self._end, limit)
        return True

    def is_completed(self) -> bool:
        return self.exception() is not None or bool(self._end.query())

    def exception(self) -> BaseException | None:
        try:
            self._channel.check()
        except Error as error:
            return error
        return None

    def get_future(self) -> Any:
        """A future that is complete at once, and makes the streams of those who use it wait for the call."""
        channel = self._channel
        future: Future[list[Tensor]] = Future(devices=[channel.device])
        with _cuda.device(channel.device), _cuda.stream(channel.stream):
            self.wait() if self._blocks else channel.stream.wait_event(self._end)
            future.set_result(self.outputs)
        return future

    def get_future_result(self) -> Any:
        raise UnsupportedError("a call on CUDA has no future of its outcome; poll `is_completed` and `exception`")


class Cuda:
    """The CUDA side of a group: a communicator of all ranks, and one for each pair that sends outside a batch."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._channels: dict[int | None, _Channel] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._watchdog: threading.Thread | None = None
        self._blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").strip().lower() in ("1", "y", "yes", "t", "true")

    def channel(self, device: torch.device, peer: int | None = None) -> _Channel:
        """The communicator with `peer`, or else that of all ranks. The first call waits for the other members."""
        channel = self._channels.get(peer) or self._connect(device, peer)
        if channel.device != device:
            message = f"the group uses {channel.device} on this rank, but the tensor is on {device}"
            raise InvalidArgumentError(f"{message}; make a group for each device")
        return channel

    def issue(
        self,
        channel: _Channel,
        plan: plans.Plan,
        outputs: list[Tensor],
        inputs: Sequence[Tensor],
        is_async: bool,
        timeout: float | None,
    ) -> Enqueued:
        # Once a hold has ended in a device error, CUDA's own exception would come first, and names no rank.
        channel.check()
        current = _cuda.current_stream(channel.device)
        stream, end = channel.stream if is_async else current, _cuda.Event()
        if is_async:
            stream.wait_stream(current)
        try:
            # The plan's own buffers belong to the stream that is current here, so they are safe to free at once.
            # Leaving a stream restores that of the current device, which would make a context on a GPU not in use.
            with _cuda.device(channel.device), _cuda.stream(stream) if is_async else contextlib.nullcontext():
                plans.run(plan, channel.link, stream.cuda_stream, timeout)
                is_capturing = _cuda.is_current_stream_capturing()
        except Error:
            # A failed call is launched all the same, and fills its output.
            current.wait_stream(stream)
            channel.check()
            raise
        end.record(stream)
        held = [*outputs, *inputs] if is_async else []
        if not is_capturing:
            with self._lock:
                flying, channel.last_end = channel.in_flight, end
                while flying and (not flying[0][1] or flying[0][0].query()):
                    flying.popleft()
                if held:
                    flying.append((end, held))
        return Enqueued(outputs, channel, end, held, self._blocks)

    def synchronize(self) -> None:
        """Blocks until the group's calls have ended, and the current stream's work, as NCCL's barrier does."""
        for channel in list(self._channels.values()):
            channel.check()
            streams = [_cuda.current_stream(channel.device)]
            # A send to one peer may rightly be received only after a barrier.
            if channel is self._channels.get(None):
                streams.append(channel.stream)
            for stream in streams:
                channel.outlast(stream.record_event(), None)

    def is_idle(self) -> bool:
        """Whether each communicator's calls have ended, or have failed."""
        return all(channel.is_idle() for channel in list(self._channels.values()))

    def leave(self) -> None:
        for channel in list(self._channels.values()):
            channel.has_shown_failure = True
            channel.link.native.leave()

    def close(self) -> None:
        """Waits for the queued calls, and raises a failure that the program has not seen yet."""
        self._closed.set()
        if self._watchdog is not None:
            self._watchdog.join()
        unseen = None
        for peer, channel in list(self._channels.items()):
            was_shown = channel.has_shown_failure
            # Closing would wait too, but Ctrl-C could not end that.
            with contextlib.suppress(Error):
                if channel.last_end is not None:
                    channel.outlast(channel.last_end, None)
            del self._channels[peer]
            try:
                channel.link.check(Communicator.close)
            except Error as error:
                unseen = unseen if was_shown else error
        if unseen is not None:
            raise unseen

    def _connect(self, device: torch.device, peer: int | None) -> _Channel:
        rendezvous = self._rendezvous
        rendezvous.check_members([])
        if _is_capturing(device):
            raise InvalidArgumentError("a group's first CUDA call connects, and cannot be captured; make one before")
        members = range(len(rendezvous.ranks)) if peer is None else sorted({rendezvous.rank, peer})
        name = "cuda" if peer is None else f"cuda-{members[0]}-{members[-1]}"
        channel = _Channel(rendezvous.connect(name, members, device.index, rendezvous.timeout), device)
        self._channels[peer] = channel
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=self._watch, name="weftline-watchdog", daemon=True)
            self._watchdog.start()
        return channel

    def _watch(self) -> None:
        """Logs the first failure, for a program that is blocked behind the held stream and so gets no exception."""
        while not self._closed.wait(1):
            for channel in list(self._channels.values()):
                try:
                    channel.link.check(Communicator.work_status)
                except Error as error:
                    if not channel.has_shown_failure:
                        logging.getLogger("weftline").error("a call has failed, and holds its CUDA stream: %s", error)
                    return
