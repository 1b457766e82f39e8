"""The `Work` objects of calls on the CPU, and the thread that runs such calls in the background."""

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult  # type: ignore[attr-defined]
from torch.futures import Future

from weftline._errors import AbortedError, TimedOutError
from weftline.torch._eager import never_compiled

# Whether the thread is running the callbacks of a future.
_in_callback = threading.local()
_ZERO = timedelta(0)


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch writes "not given" as zero or less."""
    return timeout.total_seconds() if timeout is not None and timeout > _ZERO else None


@never_compiled
class Done(dist.Work):
    """Work that has succeeded. The other sorts derive from it."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self.outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return self.outputs

    def get_future(self) -> Any:
        future: Future[list[Tensor]] = Future()
        future.set_result(self.outputs)
        return future

    def get_future_result(self) -> Any:
        """A future of the number of a `WorkResult`, which never raises."""
        return self.get_future().then(self._verdict)

    def _verdict(self, _: object) -> int:
        error = self.exception()
        failure = WorkResult.TIMEOUT if isinstance(error, TimedOutError) else WorkResult.COMM_ERROR
        return int(WorkResult.SUCCESS if error is None else failure)


@never_compiled
class Pending(Done):
    """Work that some thread will `finish`."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__(outputs)
        self.has_started = False
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._promises: list[Future[None]] = []

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the work, unless it has ended, and runs its futures' callbacks."""
        with self._lock:
            if self._ended.is_set():
                return
            self._error = error
            self._ended.set()
        was_in_callback, _in_callback.value = getattr(_in_callback, "value", False), True
        try:
            while self._promises:
                self._promises.pop(0).set_result(None)
        finally:
            _in_callback.value = was_in_callback

    def outlast(self) -> None:
        """Returns once the work has ended, in success or failure."""
        self._ended.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (limit := seconds(timeout)) is None:
            self.outlast()
        elif not self._ended.wait(min(limit, threading.TIMEOUT_MAX)):
            raise TimedOutError(f"the work has not ended within {limit:g}s, and goes on")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Any:
        # A callback may wait for the future, as PowerSGD's do, on the very thread that would have completed it.
        if getattr(_in_callback, "value", False):
            self.outlast()

        def outcome(_: object) -> list[Tensor]:
            if self._error is not None:
                raise self._error
            return self.outputs

        # C++ takes the exception of `Future.set_exception` for a result. One from a callback is an error to it too.
        promise: Future[None] = Future()
        future = promise.then(outcome)
        with self._lock:
            if not self._ended.is_set():
                self._promises.append(promise)
                return future
        promise.set_result(None)
        return future


class Lane:
    """Runs tasks one at a time and in order, on a thread of its own or on any that waits for one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: deque[tuple[Callable[[], None], Pending]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        # Held while a task and its callbacks run. Those, or a signal handler, may take it again.
        self.turn: Any = threading.RLock()
        self._calling_back: int | None = None

    def push(self, task: Callable[[], None], work: Pending) -> None:
        """Queues the task, whose end finishes `work`."""
        with self._changed:
            if self._is_closed:
                raise AbortedError("the process group was destroyed or aborted")
            self._tasks.append((task, work))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()
            self._changed.notify()

    def run_next(self) -> None:
        """Runs the first task that no thread has taken, if there is one."""
        with self.turn:
            if self._tasks:
                self.run(*self._tasks.popleft())

    def is_calling_back(self) -> bool:
        """Whether this thread is in a callback of a task's future, and so has the turn.

        A callback's collectives must go ahead of the queued ones. On a rank where the future is already complete, the
        callback runs as it is added, before the program queues any more.
        """
        return self._calling_back is not None and self._calling_back == threading.get_ident()

    def run(self, task: Callable[[], None], work: Pending) -> None:
        """Runs a task and finishes its work. The caller has the turn."""
        work.has_started, error = True, None
        try:
            task()
        except Exception as failure:
            error = failure
        except BaseException:
            work.finish(AbortedError("the call was interrupted"))
            raise
        before, self._calling_back = self._calling_back, threading.get_ident()
        try:
            work.finish(error)
        finally:
            self._calling_back = before

    def drain(self) -> None:
        """Runs the tasks that come before a new one. The last may go on in another thread, which holds the turn."""
        while self._tasks and not self.is_calling_back():
            self.run_next()

    def close(self, timeout: float | None = None) -> bool:
        """Waits for the queued tasks to end, and says whether they did in time."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        # A future's callback or a signal handler would wait for itself.
        if self._thread is None or self._thread is threading.current_thread() or self.turn._is_owned():
            return True
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._is_closed)
                if not self._tasks:
                    return
            self.run_next()


@never_compiled
class Queued(Pending):
    """A collective in a lane. A thread that waits for it runs it if it can, to save two changes of thread."""

    def __init__(self, outputs: list[Tensor], lane: Lane) -> None:
        super().__init__(outputs)
        self._lane = lane

    def outlast(self) -> None:
        # Whoever has the turn may go on to later calls, so waiting for the turn could outlast this one.
        if self._lane.turn.acquire(blocking=False):
            try:
                while not self.has_started:
                    self._lane.run_next()
            finally:
                self._lane.turn.release()
        super().outlast()
