"""A communicator whose errors name ranks as `torch.distributed.get_rank()` does."""

import contextlib
import re
from collections.abc import Callable, Sequence

from weftline._errors import Error
from weftline.torch._native import Communicator

Side = tuple[int, int]
Call = tuple[str, str, str, Side, Side, int, list[int] | None]

_RANKS = re.compile(r"\branks? \d+(?:(?:, | and | to )\d+)*")


class Link:
    """A communicator of some ranks of the job. `ranks` holds the global rank of each."""

    def __init__(self, ranks: Sequence[int], connect: Callable[[], Communicator]) -> None:
        self.ranks = ranks
        try:
            self.native = connect()
        except Error as error:
            raise self.renumbered(error) from None

    def issue(self, calls: Sequence[Call], stream: int = 0, timeout: float | None = None) -> None:
        try:
            self.native.issue(calls, stream, timeout)
        except Error as error:
            raise self.renumbered(error) from None

    def check(self, query: Callable[..., None], *arguments: int) -> None:
        """Calls a method of the native communicator that only raises or returns."""
        try:
            query(self.native, *arguments)
        except Error as error:
            raise self.renumbered(error) from None

    def discard(self) -> None:
        """Closes a communicator whose failure, if it has one, has been reported or does not matter."""
        with contextlib.suppress(Error):
            self.native.close()

    def renumbered(self, error: Error) -> Error:
        def renumber(rank: int) -> int:
            return self.ranks[rank] if rank < len(self.ranks) else rank

        def renumber_text(ranks: re.Match[str]) -> str:
            return re.sub(r"\d+", lambda rank: str(renumber(int(rank[0]))), ranks[0])

        message = _RANKS.sub(renumber_text, str(error))
        # The group's timeout wins over the variable, so raising that would not help.
        message = message.replace("raise WEFTLINE_TIMEOUT", "raise the process group's timeout")
        rank, peer = (None if rank is None else renumber(rank) for rank in (error.rank, error.peer))
        return type(error)(message, rank, peer, error.code)
