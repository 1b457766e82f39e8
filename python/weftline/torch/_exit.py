"""Ends the groups that a program has not destroyed when it exits.

Python does not tell an exit handler the status of `sys.exit`, which `mp.spawn` calls after an exception. So the program
may have succeeded, and its queued calls are waited for. A peer may first be in another call that needs this rank,
though. To keep the two from waiting for each other, that other call is failed early, whichever group it is in.
"""

import atexit
import logging
import os
import sys
from typing import Protocol

from weftline._errors import Error
from weftline.torch._rendezvous import poll


class Group(Protocol):
    def abort(self) -> None: ...
    def shutdown(self) -> None: ...
    def _is_idle(self) -> bool: ...
    def _start_no_more_calls(self) -> None: ...


# The open groups of each process, by their `id`. A forked child inherits its parent's entry, and leaves it alone.
_groups: dict[int, dict[int, Group]] = {}


def _open() -> list[Group]:
    return list(_groups.get(os.getpid(), {}).values())


def remember(group: Group) -> None:
    if os.getpid() not in _groups:
        atexit.register(end_groups)
    _groups.setdefault(os.getpid(), {})[id(group)] = group


def forget(group: Group) -> None:
    _groups[os.getpid()].pop(id(group), None)


def end_groups() -> None:
    try:
        if not hasattr(sys, "last_value"):
            for group in _open():
                group._start_no_more_calls()
            poll(_shut_idle_groups_down)
    finally:
        # Groups are left after an uncaught exception, or after Ctrl-C in the wait.
        for group in _open():
            group.abort()


def _shut_idle_groups_down() -> bool:
    """Says whether none is left open."""
    for group in _open():
        if group._is_idle():
            try:
                group.shutdown()
            except Error as error:
                logging.getLogger("weftline").error("a group had a failure that no call has raised: %s", error)
    return not _open()
