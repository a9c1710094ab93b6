"""Keeps what was learnt when a signal asks the process to end.

A cluster sends SIGTERM at a job's time limit, and a terminal sends SIGHUP when it closes. An agent
in someone else's loop saves and then dies (`save_first`). A loop of our own stops (`Stop`).
"""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Windows has SIGBREAK, for Ctrl-Break, and no SIGHUP.
ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]

_saves: set[weakref.WeakMethod[Callable[[], None]]] = set()
_owner = 0  # the process that has the saves: a fork inherits the handler
_unfinished = 0  # the depth of `postponed` blocks
_held: Callable[[], None] | None = None  # the response to a signal that came within one


def save_first(method: Callable[[], None]) -> None:
    """Has an ending signal call `method` while its object lives, unless the program handles it."""
    global _owner
    _owner = os.getpid()
    _saves.add(weakref.WeakMethod(method, _saves.discard))
    _install(_save_and_die, [n for n in ENDING if signal.getsignal(n) == signal.SIG_DFL])


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Holds signals back during work of which no half should be saved."""
    global _unfinished, _held
    _unfinished += 1
    try:
        yield
    finally:
        _unfinished -= 1
        if _held and not _unfinished:
            respond, _held = _held, None
            respond()


class Stop:
    """Notes Ctrl-C or an ending signal, so that a loop can stop between two steps.

    A second Ctrl-C raises KeyboardInterrupt, for a step that hangs. An ignored signal, such as
    SIGHUP under `nohup`, stays ignored.
    """

    def __init__(self) -> None:
        self.signal = 0  # the number of the first that came
        self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        heard = [n for n in (signal.SIGINT, *ENDING) if signal.getsignal(n) != signal.SIG_IGN]
        earlier = _install(self._note, heard)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Has any of the signals raise KeyboardInterrupt, in work that can be dropped."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    def _note(self, number: int, frame: object) -> None:
        again, self.signal = self.signal and number == signal.SIGINT, self.signal or number
        if again or self._at_once:
            self._at_once = False
            _when_finished(_interrupt)


def _install(handler: Callable[[int, Any], None], numbers: Iterable[int]) -> dict[int, Any]:
    """Returns the handlers that it replaced. Python lets only the main thread set one."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in numbers}


def _when_finished(respond: Callable[[], None]) -> None:
    global _held
    if _unfinished:
        _held = respond
    else:
        respond()


def _interrupt() -> None:
    raise KeyboardInterrupt


def _save_and_die(number: int, frame: object) -> None:
    def respond() -> None:
        signal.signal(number, signal.SIG_IGN)  # a closing terminal sends SIGHUP twice
        try:
            for reference in list(_saves) if os.getpid() == _owner else []:
                if save := reference():
                    save()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    _when_finished(respond) if os.getpid() == _owner else respond()
