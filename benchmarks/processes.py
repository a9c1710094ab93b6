"""Runs each job in a process of its own, which may crash or hang at no cost to the others."""

import collections
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.jobs import ROOT, Job

_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 2  # a process that is stuck in the GPU's driver may never die


class Outcome(NamedTuple):
    job: Job
    text: str  # "ok", or what went wrong
    seconds: float = 0
    output: str = ""
    cut_short: bool = False  # by the deadline, and not by its own limit


def execute(
    jobs: Iterable[Job], deadline: float, environment: dict[str, str], at_once: int = 1
) -> Iterator[Outcome]:
    """Runs the jobs, and stops them at `deadline` (on `time.monotonic`) or when it is closed."""
    waiting, running = collections.deque(jobs), list[_Process]()
    try:
        while waiting or running:
            if waiting and len(running) < at_once:
                job = waiting.popleft()
                if time.monotonic() >= deadline:
                    yield Outcome(job, "not run: out of time", cut_short=True)
                    continue
                try:
                    running.append(_Process(job, deadline, environment))
                except OSError as error:
                    yield Outcome(job, f"failed: {error}")
            elif ended := next((process for process in running if process.is_over()), None):
                running.remove(ended)
                yield ended.end()
            else:
                time.sleep(_POLL_SECONDS)
    finally:
        for process in running:
            process.end()


class _Process:
    def __init__(self, job: Job, deadline: float, environment: dict[str, str]) -> None:
        self.job, self.began = job, time.monotonic()
        self.allowed = min(job.seconds, deadline - self.began)
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            start_new_session=True,
        )

    def is_over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.began + self.allowed

    def end(self) -> Outcome:
        status = self.process.poll()
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self.process.pid, signal.SIGKILL)  # with any workers that it left
            self.process.wait(_SECONDS_TO_DIE)
        with self.output:
            self.output.seek(0)
            output = self.output.read()
        if status is None:
            text = f"timed out after {self.allowed:.0f} s"
        elif status < 0:
            text = f"crashed: {signal.strsignal(-status)}"
        elif status:
            text = ": ".join([f"failed with status {status}", *output.strip().splitlines()[-1:]])
        else:
            text = "ok"
        cut_short = status is None and self.allowed < self.job.seconds
        return Outcome(self.job, text, time.monotonic() - self.began, output, cut_short)
