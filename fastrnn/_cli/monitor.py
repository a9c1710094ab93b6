"""Follows a training run from inside its environment's step, as skrl's trainers have no hooks."""

import collections
import contextlib
import csv
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastrnn._cli import folder
from fastrnn._files import write_whole

_RECENT_EPISODES = 100
_STEPS_A_READ = 64  # of rewards from the device, which the host has to wait for


class Progress:
    """Saved in each checkpoint, so that it always agrees with the weights."""

    def __init__(self, agent: Any) -> None:
        self.transitions, self.best_return = 0, -float("inf")
        agent.checkpoint_modules["run"] = self

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)


class Stopped(Exception):
    """Its argument is the signal's number."""


class Monitor:
    """Logs episodes, saves checkpoints, follows the schedule, and stops between two updates."""

    def __init__(self, agent: Any, env: Any, schedule: Callable[[float], None]) -> None:
        self._agent, self._schedule, self.progress = agent, schedule, Progress(agent)
        self._step, env.step = env.step, self.step
        self._unread: list[Tensor] = []  # each step's [rows, 2]: the reward, and whether it ended
        self._totals = np.zeros((env.num_envs, 2))  # each row's return and length so far
        self._recent = collections.deque[float](maxlen=_RECENT_EPISODES)
        self._unsaved: list[float] = []  # returns since the last checkpoint
        self._signal = self._steps = 0

    @contextlib.contextmanager
    def following(self, path: Path, budget: int, checkpoint_interval: int) -> Iterator[None]:
        self._path, self._budget, self._interval = path, budget, checkpoint_interval
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context((path / folder.EPISODES).open("a", newline=""))
            self._log = csv.writer(self._file)
            if not self._file.tell():
                self._log.writerow(folder.COLUMNS)
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._ask_to_stop))
            self._bar = stack.enter_context(
                tqdm(
                    initial=self.progress.transitions,
                    total=budget,
                    unit=" transitions",
                    unit_scale=True,
                    smoothing=0,  # steps are quick and updates slow: show the speed of both
                    mininterval=0.2 if sys.stdout.isatty() else 10,
                    file=sys.stdout,
                )
            )
            try:
                yield
            finally:  # an environment that fails costs none of the training before it
                self._save()

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # for an environment that hangs
        self._signal = number

    def step(self, actions: Tensor) -> Any:
        if self._signal:
            raise Stopped(self._signal)
        if self._steps and self._interval and self._steps % self._interval == 0:
            self._save()
        self._schedule(self.progress.transitions / self._budget)

        result = _, rewards, terminated, truncated, _ = self._step(actions)
        self._steps += 1
        self.progress.transitions += len(rewards)
        self._unread.append(torch.cat([rewards, terminated | truncated], dim=1))
        if len(self._unread) == _STEPS_A_READ:
            self._log_episodes()
        self._bar.update(len(rewards))
        return result

    def _log_episodes(self) -> None:
        steps = torch.stack(self._unread).cpu().double().numpy() if self._unread else ()
        self._unread.clear()
        transitions = self.progress.transitions - len(steps) * len(self._totals)
        for step in steps:
            rewards, done = step[:, 0], step[:, 1] != 0
            transitions += len(rewards)
            self._totals[:, 0] += rewards
            self._totals[:, 1] += 1
            for total, length in self._totals[done].tolist():
                self._log.writerow([transitions, f"{total:.7g}", int(length)])
                self._recent.append(total)
                self._unsaved.append(total)
            self._totals[done] = 0
        if self._recent:
            self._bar.set_postfix_str(f"return {statistics.fmean(self._recent):.4g}", refresh=False)

    def _save(self) -> None:
        self._log_episodes()
        progress, copies = self.progress, []
        numbered = f"{folder.CHECKPOINTS}/agent_{progress.transitions}.pt"
        if not (self._path / numbered).exists():
            copies.append(numbered)
        if self._unsaved and (mean := statistics.fmean(self._unsaved)) > progress.best_return:
            progress.best_return = mean
            copies.append(folder.BEST)
        self._unsaved.clear()
        self._file.flush()
        self._agent.save(latest := self._path / folder.LATEST)
        for name in copies:
            write_whole(self._path / name, latest.read_bytes())
