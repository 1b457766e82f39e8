"""Sends and receives of CPU tensors, with Gloo's rules: tags, any source, and no order among a rank's calls.

A communicator on the CPU makes one call at a time. So each direction between two ranks gets its own communicator and
thread, on first use. A message is a header with its tag and size, and then its bytes. A rank reads from a peer only
while a receive could match, and sets aside the messages that come before the one it wants.
"""

import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from weftline._errors import AbortedError, Error, InvalidArgumentError, MismatchError, TimedOutError
from weftline.torch import _plans as plans
from weftline.torch._eager import never_compiled
from weftline.torch._link import Link
from weftline.torch._native import Communicator
from weftline.torch._rendezvous import Rendezvous, poll
from weftline.torch._work import Lane, Pending


@never_compiled
class Transfer(Pending):
    """A send or a receive. `peer` is `None` while a receive from any source has no match.

    As in Gloo, the group's timeout counts from the start of the wait, so a receive can be posted long in advance.
    """

    def __init__(self, mailbox: "Mailbox", name: str, tensor: Tensor, peer: int | None, tag: int) -> None:
        super().__init__([tensor])
        self.mailbox, self.name, self.tensor, self.peer, self.tag = mailbox, name, tensor, peer, tag
        self.failed_sources: set[int] = set()

    def outlast(self) -> None:
        timeout = self.mailbox.rendezvous.timeout
        if not self._ended.wait(min(timeout, threading.TIMEOUT_MAX)):
            self.mailbox.give_up(self, timeout)
            self._ended.wait()

    def _source_rank(self) -> int:
        if self.peer is None:
            raise InvalidArgumentError("the receive has no source yet; wait for it first")
        return self.peer

    source_rank = _source_rank


class _Route:
    """One direction between two ranks. Only its lane connects and uses its link."""

    def __init__(self, rendezvous: Rendezvous, source: int, target: int) -> None:
        self.rendezvous, self.members, self.name = rendezvous, [source, target], f"{source}-to-{target}"
        self.lane = Lane(f"weftline-{self.name}")
        self.link: Link | None = None
        self.failure: Exception | None = None
        # Whether the lane has a task that reads for the posted receives. The mailbox's lock guards it.
        self.is_reading = False

    def run(self, plan: plans.Plan) -> None:
        try:
            if self.link is None and self.failure is None:
                self.link = self.rendezvous.connect(self.name, self.members, None, math.inf, self.check)
            self.check()
            assert self.link is not None
            plans.run(plan, self.link, 0, math.inf)
        except Exception as error:
            self.fail(error)
            self.check()

    def check(self) -> None:
        if self.failure is not None:
            # Each raise would add its frames, and their tensors, to the one traceback.
            raise self.failure.with_traceback(None)

    def fail(self, error: Exception) -> None:
        """Ends the route's present and later work with the first error."""
        self.failure = self.failure or error
        if self.link is not None:
            self.link.native.leave()


class Mailbox:
    """The sends and receives of one rank of a group."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous, self._rank = rendezvous, rendezvous.rank
        self._lock = threading.Lock()
        self._routes: dict[tuple[int, int], _Route] = {}
        # The receives that have no message yet, and the messages that have no receive as (source, tag, bytes).
        self._posted: list[Transfer] = []
        self._early: list[tuple[int, int, Tensor]] = []

    def send(self, tensor: Tensor, peer: int, tag: int) -> Transfer:
        work = Transfer(self, "send", tensor, peer, tag)
        if peer == self._rank:
            self._arrive(peer, tag, tensor.nbytes, lambda target: target.copy_(_bytes_of(plans.readable(tensor))))
            work.finish()
        else:
            route, header = self._route(self._rank, peer), _header(tag, tensor.nbytes)

            def transmit() -> None:
                route.run(plans.send(header, 1))
                route.run(plans.send(tensor, 1))

            route.lane.push(transmit, work)
        return work

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Transfer:
        work = Transfer(self, "receive", tensor, peer, tag)
        self.rendezvous.check_members([])
        with self._lock:
            found = next((i for i, early in enumerate(self._early) if _matches(work, *early[:2])), None)
            early = None if found is None else self._early.pop(found)
            if early is None:
                self._posted.append(work)
        if early is not None:
            self._fill(work, early[0], len(early[2]), lambda target: target.copy_(early[2]))
            return work
        sources = range(len(self.rendezvous.ranks)) if peer is None else [peer]
        for source in sources:
            if source != self._rank:
                self._start_reading(source)
        return work

    def give_up(self, work: Transfer, timeout: float) -> None:
        """Ends a transfer whose wait has reached the timeout."""
        me, peer = self.rendezvous.ranks[self._rank], None if work.peer is None else self.rendezvous.ranks[work.peer]
        whom = "any rank" if peer is None else f"rank {peer}"
        message = f"on rank {me}: the {work.name} with tag {work.tag} waited {timeout:g}s for {whom}"
        error = TimedOutError(f"{message}; if that is no fault, raise the process group's timeout", me, peer)
        if self._withdraw(work):
            work.finish(error)
        elif work.peer is not None:
            self._route(*((self._rank, work.peer) if work.name == "send" else (work.peer, self._rank))).fail(error)

    def close(self) -> None:
        """Ends the transfers that have not ended."""
        error = AbortedError("the process group was destroyed or aborted")
        with self._lock:
            routes, posted, self._posted = list(self._routes.values()), self._posted, []
        for work in posted:
            work.finish(error)
        for route in routes:
            route.fail(error)
        for route in routes:
            route.lane.close()
            if route.link is not None:
                route.link.discard()

    def _route(self, source: int, target: int) -> _Route:
        with self._lock:
            if (source, target) not in self._routes:
                self._routes[source, target] = _Route(self.rendezvous, source, target)
            return self._routes[source, target]

    def _withdraw(self, work: Transfer) -> bool:
        """Says whether the receive was still waiting for a message. It then gets none."""
        with self._lock:
            is_posted = work in self._posted
            if is_posted:
                self._posted.remove(work)
            return is_posted

    def _start_reading(self, source: int) -> None:
        """One task reads for all receives. A task for each would pile up behind a silent peer, with their tensors."""
        route = self._route(source, self._rank)

        def goes_on() -> bool:
            with self._lock:
                route.is_reading = bool(self._awaiting(source))
                return route.is_reading

        def has_news() -> bool:
            with self._lock:
                if not self._awaiting(source):
                    return True
            if self.rendezvous.has_arrived(route.name, source):
                return True
            self.rendezvous.check_members([source])
            self.rendezvous.check_none_exits([source])
            return False

        def read() -> None:
            try:
                if route.link is None:
                    poll(has_news)
                while goes_on():
                    route.run(plans.receive(header := _header(0, 0), 0))
                    tag, size = header.tolist()
                    self._arrive(source, tag, size, lambda target: route.run(plans.receive(target, 0)))
            except Exception as error:
                with self._lock:
                    route.is_reading, works = False, self._awaiting(source)
                for work in works:
                    self._lose_source(work, source, error)

        with self._lock:
            was_reading, route.is_reading = route.is_reading, True
        if not was_reading:
            route.lane.push(read, Pending([]))

    def _awaiting(self, source: int) -> list[Transfer]:
        return [work for work in self._posted if work.peer in (None, source)]

    def _lose_source(self, work: Transfer, source: int, error: Exception) -> None:
        """A receive from any source outlives the ranks that end cleanly, as long as one is left."""
        work.failed_sources.add(source)
        if work.peer is None and len(work.failed_sources) < len(self.rendezvous.ranks) - 1:
            try:
                self.rendezvous.cpu.check(Communicator.status)
                return
            except Error as failure:
                error = failure
        if self._withdraw(work):
            work.finish(error)

    def _arrive(self, source: int, tag: int, size: int, read: Callable[[Tensor], object]) -> None:
        """Gives a message to the first receive that matches, or sets it aside. `read` fills a tensor of bytes."""
        with self._lock:
            work = self._claim(source, tag)
        if work is not None and work.tensor.nbytes == size:
            self._fill(work, source, size, read)
            return
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            read(data)
        finally:
            if work is not None:
                self._fill(work, source, size, read)
        if work is None:
            with self._lock:
                # A receive may have been posted during the read.
                if (work := self._claim(source, tag)) is None:
                    self._early.append((source, tag, data))
            if work is not None:
                self._fill(work, source, size, lambda target: target.copy_(data))

    def _claim(self, source: int, tag: int) -> Transfer | None:
        work = next((work for work in self._posted if _matches(work, source, tag)), None)
        if work is not None:
            self._posted.remove(work)
            work.peer = source
        return work

    def _fill(self, work: Transfer, source: int, size: int, read: Callable[[Tensor], object]) -> None:
        """Ends a receive with its message, which is not read if its size is wrong."""
        work.peer, tensor = source, work.tensor
        try:
            if tensor.nbytes != size:
                me, peer = self.rendezvous.ranks[self._rank], self.rendezvous.ranks[source]
                sizes = f"{size} bytes with tag {work.tag}, but rank {me} receives {tensor.nbytes}"
                raise MismatchError(f"rank {peer} sent {sizes}", me, peer)
            with torch.inference_mode():
                target = plans.writable(tensor)
                read(_bytes_of(target))
                plans.deliver(target, tensor)
        except Exception as error:
            work.finish(error)
        else:
            work.finish()


def _matches(work: Transfer, source: int, tag: int) -> bool:
    return work.tag == tag and work.peer in (None, source)


def _header(tag: int, size: int) -> Tensor:
    return torch.tensor([tag, size], dtype=torch.int64, device="cpu")


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
