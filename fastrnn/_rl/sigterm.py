"""Saves before SIGTERM ends the process, as a cluster does at a job's time limit."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator

_saves: set[weakref.WeakMethod[Callable[[], None]]] = set()
_owner = 0  # the process that has them: a fork inherits the handler
_unfinished, _received = 0, False


def save_first(method: Callable[[], None]) -> None:
    """Has SIGTERM call `method` while its object lives, unless the program handles the signal."""
    global _owner
    ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _handle)
    if ours and threading.current_thread() is threading.main_thread():
        _owner = os.getpid()
        _saves.add(weakref.WeakMethod(method, _saves.discard))
        signal.signal(signal.SIGTERM, _handle)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Holds SIGTERM back during work of which no half should be saved."""
    global _unfinished
    _unfinished += 1
    try:
        yield
    finally:
        _unfinished -= 1
        if _received:
            _handle()


def _handle(*_: object) -> None:
    global _received
    _received = bool(_unfinished) and os.getpid() == _owner
    if not _received:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            for reference in list(_saves) if os.getpid() == _owner else []:
                if save := reference():
                    save()
        finally:
            signal.raise_signal(signal.SIGTERM)
