"""The exceptions, one for each kind of error."""


class Error(RuntimeError):
    """A failure of Weftline's. Its message names the cause.

    `rank` is the rank on which the error arose, which need not be the one that raises it. `peer` is the other rank
    involved: the one that was lost, was late or disagreed. `code` is the operating system's or the vendor's own.
    """

    def __init__(self, message: str, rank: int | None = None, peer: int | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.peer = peer
        self.code = code


class InvalidArgumentError(Error, ValueError):
    """The call was refused. Nothing was written, and the communicator goes on."""


class UnsupportedError(Error):
    """The request is valid, but this machine, backend or algorithm cannot serve it."""


class ExhaustedError(Error):
    """Memory or descriptors ran out."""


class SystemCallError(Error):
    """The operating system or a vendor's library refused a call."""


class NetworkError(Error):
    """A connection or a network provider failed."""


class TimedOutError(Error):
    """A wait for `peer` reached its deadline."""


class PeerLostError(Error):
    """The rank `peer` was needed, and has exited or left."""


class MismatchError(Error):
    """Ranks made different calls, or were set up differently."""


class AbortedError(Error):
    """The communicator was aborted."""


class BusyError(Error):
    """The communicator was used from two threads at once."""
