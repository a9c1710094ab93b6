"""Runs each environment in a process of its own, for `vectorization: async`."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from fastrnn._rl import random_numbers, sigterm


class Processes(gymnasium.vector.AsyncVectorEnv):
    """Kills its workers when a call fails or is interrupted, since `close` would wait for them."""

    def __init__(self, makers: list[Callable[[], Any]], **arguments: Any) -> None:
        self.processes: list[Any] = []
        makers = [functools.partial(_make_in_worker, make, os.getpid()) for make in makers]
        with self._killing_on_failure():
            super().__init__(makers, **arguments)

    def step(self, actions: Any) -> Any:
        with self._killing_on_failure():
            return super().step(actions)

    def reset(self, **arguments: Any) -> Any:
        with self._killing_on_failure():
            return super().reset(**arguments)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with self._killing_on_failure():
            return super().call(name, *args, **kwargs)

    def close_extras(self, **arguments: Any) -> None:
        with self._killing_on_failure():
            super().close_extras()  # never with `terminate`, whose SIGTERM the workers ignore

    @contextlib.contextmanager
    def _killing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for process in self.processes:
                if process.is_alive():
                    process.kill()
                    process.join()
            self.closed = True
            if isinstance(error, (EOFError, BrokenPipeError, ConnectionResetError)):
                raise ChildProcessError("an environment's process has died") from error
            raise


def _make_in_worker(make: Callable[[], Any], command: int) -> Any:
    if os.getpid() == command:  # gymnasium makes one here, to read its spaces
        return make()
    # A terminal or a cluster signals every process of a job, and the step has to finish.
    for number in (signal.SIGINT, *sigterm.ENDING):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_command, daemon=True).start()
    return _SeedsGlobals(make())


def _exit_with_the_command() -> None:
    """Ends a worker that hangs after a kill -9 of the command. A fork would hold the run's lock."""
    if command := multiprocessing.parent_process():
        command.join()
        os._exit(1)


class _SeedsGlobals(gymnasium.Wrapper):
    """Gives the environment's seed to its process's global generators, which some tasks use."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            random_numbers.seed(seed)
        return self.env.reset(seed=seed, options=options)
