"""Keeps `torch.compile` out of the backend, which it would otherwise trace like any other Python code."""

import contextlib
import inspect
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def never_compiled(cls: Class) -> Class:
    """Marks the methods of a class, and all that they call, to run as they are written.

    `torch.compiler.disable` would do the same, but takes a second to import and adds to the time of every call.
    """
    # A release without this private interface must still be able to run programs that compile nothing.
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for _, method in inspect.getmembers(cls, inspect.isfunction):
            frames.set_code_exec_strategy(method.__code__, skip)
    return cls
