"""The command's training loop: it acts, steps, records, updates, logs and saves."""

import contextlib
import signal
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fastrnn._cli import folder
from fastrnn._cli.episodes import EpisodeLog
from fastrnn._cli.schedule import Schedule
from fastrnn._cli.settings import Settings
from fastrnn._files import write_whole
from fastrnn.skrl._compat.runner import observed, start_training

_CHECKPOINTS, _TENSORBOARD_POINTS = 10, 100  # in a run, unless the configuration has intervals


class Training:
    """Trains a run's agent for the rest of its budget. Building one writes nothing."""

    def __init__(self, settings: Settings, device: torch.device, resumed: Path | None) -> None:
        done = folder.load(resumed, settings, device)[1].transitions if resumed else 0
        self._budget, count = settings.transitions, settings.own["num_envs"]
        self._timesteps = (self._budget - done) // count
        if self._timesteps < 1:
            raise ValueError(
                f"the run has trained on {done:,} transitions already: give --transitions "
                f"{done + count} or more"
            )
        self._write_interval = settings.interval("write", _TENSORBOARD_POINTS)
        self._checkpoint_interval = settings.interval("checkpoint", _CHECKPOINTS)
        # A resumed run meets new episodes, and its policy is past acting at random.
        self.env = settings.environments(count, device, (settings.cfg["seed"] + done) % 2**32)
        changes = {"random_timesteps": 0} if done else {}
        self.agent = settings.agent_for(self.env, self._timesteps, **changes)
        self._schedule = Schedule(self.agent, settings.own)
        self.progress = folder.Progress(self.agent)
        if resumed:
            self.agent.load(resumed / folder.LATEST)
        self.agent.check_trainable(count)
        self._quiet = settings.cfg["trainer"].get("disable_progressbar", False)
        self.stopped_by = 0  # a signal's number

    def run(self, path: Path) -> None:
        """Saves the agent at the end, even if the environment fails."""
        self._path, self._log = path, EpisodeLog(path / folder.EPISODES, self.env.num_envs)
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._ask_to_stop))
            if self._write_interval:
                # Too long for skrl to write by timesteps, which start anew in a resumed run.
                self.agent.experiment_dir, self.agent.write_interval = str(path), sys.maxsize
                self.agent.init()
                stack.callback(self.agent.writer.close)
            stack.callback(self.env.close)
            stack.callback(self._save)
            with contextlib.suppress(KeyboardInterrupt), self._progress_bar() as bar:
                self._loop(bar)

    def _loop(self, bar: Any) -> None:
        agent, env, progress = self.agent, self.env, self.progress
        start_training(agent)
        observations, _ = env.reset()
        for timestep in range(self._timesteps):
            clock = {"timestep": timestep, "timesteps": self._timesteps}
            self._schedule(progress.transitions / self._budget)
            agent.pre_interaction(**clock)
            with torch.no_grad():
                actions = agent.act(**observed(observations), **clock)[0]
                following, rewards, terminated, truncated, infos = env.step(actions)
                agent.record_transition(
                    **observed(observations), **observed(following, "next_"), actions=actions,
                    rewards=rewards, terminated=terminated, truncated=truncated, infos=infos,
                    **clock,
                )  # fmt: skip
            agent.post_interaction(**clock)  # which updates the weights when that is due
            observations = following

            progress.transitions += env.num_envs
            self._log.add(progress.transitions, rewards, terminated | truncated)
            if bar.update(env.num_envs):
                self._show_return(bar)
            if self._write_interval and (timestep + 1) % self._write_interval == 0:
                agent.write_tracking_data(timestep=progress.transitions, timesteps=self._budget)
            if self._checkpoint_interval and (timestep + 1) % self._checkpoint_interval == 0:
                self._save()
            if self.stopped_by:
                break
        self._show_return(bar)

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        again, self.stopped_by = self.stopped_by, number
        if again and number == signal.SIGINT:
            raise KeyboardInterrupt  # for an environment that hangs

    def _progress_bar(self) -> Any:
        return tqdm(
            initial=self.progress.transitions,
            total=self._budget,
            unit=" transitions",
            unit_scale=True,
            smoothing=0,  # steps are quick and updates slow: show the speed of both
            mininterval=0.2 if sys.stdout.isatty() else 10,
            file=sys.stdout,
            disable=self._quiet,
        )

    def _show_return(self, bar: Any) -> None:
        self._log.write()
        if self._log.recent:
            bar.set_postfix_str(f"return {statistics.fmean(self._log.recent):.4g}", refresh=False)

    def _save(self) -> None:
        self._log.write()
        progress, returns, copies = self.progress, self._log.unsaved, []
        numbered = f"{folder.CHECKPOINTS}/agent_{progress.transitions}.pt"
        if not (self._path / numbered).exists():
            copies.append(numbered)
        if returns and (mean := statistics.fmean(returns)) > progress.best_return:
            progress.best_return = mean
            copies.append(folder.BEST)
        returns.clear()
        self.agent.save(latest := self._path / folder.LATEST)
        for name in copies:
            write_whole(self._path / name, latest.read_bytes())
