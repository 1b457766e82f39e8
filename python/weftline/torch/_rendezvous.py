"""Making a group's communicators through its store.

Every wait polls. A blocking wait would keep other threads from the store, and would notice neither Ctrl-C nor a lost
rank.
"""

import contextlib
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from torch._C._distributed_c10d import Store
from torch.distributed import DistError

from weftline._errors import AbortedError, Error, InvalidArgumentError, PeerLostError, TimedOutError
from weftline.torch._link import Link
from weftline.torch._native import Communicator, unique_id

_REFUSED = b"refused: "


def poll(is_ready: Callable[[], bool], timeout: float = math.inf, shortest_pause: float = 0.001) -> bool:
    """Asks until the answer is yes or the time is up. It asks ever less often, so that many ranks can share a store."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        time.sleep(min(max(waited / 8, shortest_pause), 0.25))
    return True


def _cores() -> int:
    """This rank's share of the cores on which it may run."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return len(os.sched_getaffinity(0)) // (max(int(neighbours), 1) if neighbours.isdecimal() else 1)


class Rendezvous:
    """Connects the CPU communicator of a group at once, and others on demand. Members are ranks within the group."""

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.store, self.rank, self.ranks, self.timeout = store, rank, ranks, timeout
        self.is_closed = False
        self._process = os.getpid()
        self._session = secrets.token_hex(16) if rank == 0 else self._learn_session()
        self._answered = 0
        self._announced: set[str] = set()
        self.cpu = self._meet("cpu", range(len(ranks)), None, timeout, self._answer_tickets)

    def connect(
        self,
        name: str,
        members: Sequence[int],
        cuda_device: int | None,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> Link:
        """Waits until all members have asked for the communicator with this name, or until `check` raises."""

        def tend() -> None:
            check()
            self.check_members(members)
            self.check_none_exits(members)

        with self._blaming_the_lost(members):
            return self._meet(name, members, cuda_device, timeout, tend)

    def has_arrived(self, name: str, member: int) -> bool:
        with self._blaming_the_lost([member]):
            return self.store.check([f"{self._session}/{name}/{member}"])

    def announce_exit(self) -> None:
        """Says that this rank will make no more communicators, although it stays for its queued calls."""
        with contextlib.suppress(DistError):
            self.store.set(f"{self._session}/exits/{self.rank}", "")
            self.store.set(f"{self._session}/exits", "")

    def check_none_exits(self, members: Sequence[int]) -> None:
        with self._blaming_the_lost(members):
            for member in members if self.store.check([f"{self._session}/exits"]) else ():
                if self.store.check([f"{self._session}/exits/{member}"]):
                    me, peer = self.ranks[self.rank], self.ranks[member]
                    raise PeerLostError(f"on rank {me}: rank {peer} is exiting; look at that rank's output", me, peer)

    @contextlib.contextmanager
    def _blaming_the_lost(self, members: Sequence[int]) -> Iterator[None]:
        """Without a launcher rank 0 serves the store, so a broken store is often the first sign of a lost rank."""

        def raise_if_lost() -> bool:
            self.check_members([*members, 0])
            return False

        try:
            yield
        except DistError:
            poll(raise_if_lost, 1)
            raise

    def is_inherited(self) -> bool:
        """Whether this is a forked child, which shares its parent's memory and sockets and must leave them alone."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_inherited():
            raise InvalidArgumentError("a forked child, such as a DataLoader's worker, cannot use its parent's group")

    def check_members(self, members: Sequence[int]) -> None:
        if self.is_closed:
            raise AbortedError("the process group was destroyed or aborted")
        for member in members:
            self.cpu.check(Communicator.peer_status, member)

    # A store keeps its keys when torchrun restarts the job, or when a program makes a group of the same name again. So
    # all keys but these two start with a random session name. A rank learns that by drawing a ticket, whose number
    # is new to the store, and rank 0 answers the latest tickets.
    def _learn_session(self) -> str:
        key = f"session/{self.store.add('tickets', 1)}"
        if not poll(lambda: self.store.check([key]), self.timeout):
            raise self._overdue([0], self.timeout)
        return self.store.get(key).decode()

    def _answer_tickets(self) -> None:
        if self.rank == 0:
            drawn = self.store.add("tickets", 0)
            for ticket in range(max(self._answered, drawn - len(self.ranks) + 1), drawn):
                self.store.set(f"session/{ticket + 1}", self._session)
            self._answered = drawn

    def _meet(
        self, name: str, members: Sequence[int], cuda_device: int | None, timeout: float, tend: Callable[[], None]
    ) -> Link:
        """The first member makes the id only once all have arrived, so that nobody waits long where it cannot poll."""
        store, prefix, is_first = self.store, f"{self._session}/{name}", self.rank == members[0]
        # A call that was interrupted or timed out may be made again, and its rank must not count twice.
        if name not in self._announced:
            self._announced.add(name)
            store.set(f"{prefix}/{self.rank}", "")
            store.add(f"{prefix}/arrived", 1)

        def is_ready() -> bool:
            if store.add(f"{prefix}/arrived", 0) >= len(members) if is_first else store.check([f"{prefix}/id"]):
                return True
            tend()
            return False

        if not poll(is_ready, timeout):
            late = [member for member in members if not store.check([f"{prefix}/{member}"])]
            raise self._overdue(late or [members[0]], timeout)
        if is_first:
            try:
                id = unique_id()
            except Error as error:
                store.set(f"{prefix}/id", _REFUSED.decode() + str(error))
                raise
            store.set(f"{prefix}/id", id.hex())
        elif (posted := store.get(f"{prefix}/id")).startswith(_REFUSED):
            first = self.ranks[members[0]]
            raise Error(f"on rank {first}: {posted.removeprefix(_REFUSED).decode()}", first)
        else:
            id = bytes.fromhex(posted.decode())
        rank, ranks = members.index(self.rank), [self.ranks[member] for member in members]
        return Link(ranks, lambda: Communicator(id, rank, len(ranks), cuda_device, self.timeout, _cores()))

    def _overdue(self, late: Sequence[int], timeout: float) -> TimedOutError:
        me, names = self.ranks[self.rank], ", ".join(f"rank {self.ranks[member]}" for member in late)
        message = f"on rank {me}: connecting waited {timeout:g}s for {names}"
        return TimedOutError(f"{message}; if that is no fault, raise the group's timeout", me, self.ranks[late[0]])
