"""Follows a training run from inside its environment's step, as skrl's trainers have no hooks."""

import collections
import contextlib
import csv
import signal
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fastrnn._cli import folder

_RECENT_EPISODES = 100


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
    """Logs episodes, saves checkpoints, lowers the rates, and stops between two updates."""

    def __init__(self, agent: Any, env: Any, decay: bool) -> None:
        """Before a checkpoint is loaded, while the rates are those of the configuration."""
        self._agent, self._decay, self.progress = agent, decay, Progress(agent)
        self._step, env.step = env.step, self.step
        self._rates = {
            optimizer: [float(group["lr"]) for group in optimizer.param_groups]
            for optimizer in agent.checkpoint_modules.values()
            if isinstance(optimizer, torch.optim.Optimizer)
        }
        self._totals = torch.zeros(env.num_envs, 2, dtype=torch.float64, device=env.device)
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

    def has_updated(self) -> bool:
        return any(optimizer.state for optimizer in self._rates)

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # for an environment that hangs
        self._signal = number

    def step(self, actions: Tensor) -> Any:
        if self._signal:
            raise Stopped(self._signal)
        if self._steps and self._interval and self._steps % self._interval == 0:
            self._save()
        share = 1 - self.progress.transitions / self._budget
        for optimizer, rates in self._rates.items() if self._decay else ():
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["initial_lr"], group["lr"] = rate, rate * share  # as a scheduler would

        result = _, rewards, terminated, truncated, _ = self._step(actions)
        self._steps += 1
        self.progress.transitions += len(rewards)
        self._totals += torch.constant_pad_nd(rewards, (0, 1), 1)
        if (done := (terminated | truncated).view(-1)).any():
            self._finish(self._totals[done].tolist())
            self._totals[done] = 0
        self._bar.update(len(rewards))
        return result

    def _finish(self, episodes: list[list[float]]) -> None:
        for total, length in episodes:
            self._log.writerow([self.progress.transitions, f"{total:.7g}", int(length)])
            self._recent.append(total)
            self._unsaved.append(total)
        self._bar.set_postfix_str(f"return {statistics.fmean(self._recent):.4g}", refresh=False)

    def _save(self) -> None:
        progress, names = self.progress, [folder.LATEST]
        numbered = f"{folder.CHECKPOINTS}/agent_{progress.transitions}.pt"
        if not (self._path / numbered).exists():
            names.append(numbered)
        if self._unsaved and (mean := statistics.fmean(self._unsaved)) > progress.best_return:
            progress.best_return = mean
            names.append(folder.BEST)
        self._unsaved.clear()
        self._file.flush()
        (self._path / folder.CHECKPOINTS).mkdir(exist_ok=True)
        for name in names:
            self._agent.save(self._path / name)
