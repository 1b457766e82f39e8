"""Communicators that take addresses, from `python/src/torch`."""

from collections.abc import Sequence

def unique_id() -> bytes: ...

class Communicator:
    def __init__(self, id: bytes, rank: int, size: int, cuda_device: int | None, timeout: float, cores: int) -> None:
        """With two `cores` on every rank, long all-reduces over TCP take two threads."""

    def issue(
        self,
        calls: Sequence[tuple[str, str, str, tuple[int, int], tuple[int, int], int, list[int] | None]],
        stream: int,
        timeout: float | None,
    ) -> None:
        """Issues the calls as one group. On the CPU they have ended when this returns.

        A call is its name, type and operator, its input and its output as an address and a count, its root or peer,
        and any counts per rank. A timeout of `None` is the communicator's, and `math.inf` is no timeout.
        """

    def status(self) -> None: ...
    def work_status(self) -> None: ...
    def peer_status(self, peer: int) -> None: ...
    def leave(self) -> None: ...
    def close(self) -> None: ...
