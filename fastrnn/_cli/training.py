"""The command's training loop, and the parts that a run builds around it."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import EPISODES_DURING_A_RUN, checkpoints, folder, tables
from fastrnn._cli.callbacks import Callback, Evaluations, Every, ProgressBar
from fastrnn._cli.dashboards import Dashboards
from fastrnn._cli.episodes import EpisodeLog
from fastrnn._cli.evaluation import Evaluation
from fastrnn._cli.schedule import Schedule
from fastrnn._cli.settings import Settings
from fastrnn._rl.sigterm import Stop
from fastrnn.skrl._agents.off_policy import memory_file
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.runner import observed, start_training

_CHECKPOINTS, _DASHBOARD_POINTS = 10, 100  # in a run, unless the configuration has intervals


class Training:
    """Trains a run's agent for the rest of its budget. Building one writes nothing."""

    def __init__(self, settings: Settings, device: torch.device, path: Path | None = None) -> None:
        """Opens the environments and builds the agent, from the checkpoint in `path` if any."""
        self._settings, self.stop = settings, Stop()
        self.progress = checkpoints.latest_progress(path) if path else checkpoints.Progress()
        for log in (path / folder.EPISODES, path / folder.EVALUATIONS) if path else ():
            tables.returns(log)  # which refuses a log that the run could not add to
        done, count = self.progress.transitions, settings.own["num_envs"]
        self._timesteps = range(done // count, done // count + settings.timesteps_after(done))
        self._intervals = {
            name: count * settings.interval(name, parts)
            for name, parts in (("write", _DASHBOARD_POINTS), ("checkpoint", _CHECKPOINTS))
        }
        self._first_update = 0  # a timestep
        with contextlib.ExitStack() as stack:
            seed = (settings.cfg["seed"] + done) % 2**32  # a resumed run meets new episodes
            self.env = settings.environments(count, device, seed)
            stack.callback(self.env.close)
            self.agent = settings.agent_for(self.env, self._timesteps.stop)
            self._schedule = Schedule(self.agent, settings.own)
            self.agent.checkpoint_modules[checkpoints.ENTRY] = self.progress
            if path and (path / folder.LATEST).exists():
                self.agent.load(path / folder.LATEST)
            self.agent.check_trainable(count)
            if path and done and settings.agent != "PPO":
                self._refill_memory(path / folder.REPLAY)
            stack.pop_all()

    def _refill_memory(self, file: Path) -> None:
        """Loads the replay memory. Updates wait until it holds `learning_starts` steps."""
        now = self._timesteps.start
        kept = memory_file.load(self.agent, file, now) if file.exists() else 0
        self._first_update = now - kept + api.read_configuration(self.agent.cfg)["learning_starts"]
        if not kept:
            print(f"{file} is missing or too new, so the agent fills a new replay memory")

    def run(self, path: Path) -> None:
        """Trains in the folder, and saves at the end even if the environment fails."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop.listening())
            stack.callback(self.env.close)
            checkpoints.rewind(path, self.progress)
            callbacks = self._callbacks(path, stack)
            try:
                self._loop(callbacks)
            except KeyboardInterrupt:
                if not self.stop.signal:
                    raise

    def _loop(self, callbacks: list[Callback]) -> None:
        agent, env, progress = self.agent, self.env, self.progress
        start_training(agent)
        observations, _ = env.reset()
        for timestep in self._timesteps:
            clock = {"timestep": timestep, "timesteps": self._timesteps.stop}
            self._schedule(progress.transitions / self._settings.transitions)
            agent.pre_interaction(**clock)
            with torch.no_grad():
                actions = agent.act(**observed(observations), **clock)[0]
                following, rewards, terminated, truncated, infos = env.step(actions)
                agent.record_transition(
                    **observed(observations), **observed(following, "next_"), actions=actions,
                    rewards=rewards, terminated=terminated, truncated=truncated, infos=infos,
                    **clock,
                )  # fmt: skip
            observations = following
            progress.transitions += len(rewards)
            self._episodes.add(progress.transitions, rewards, terminated | truncated)
            if timestep >= self._first_update:
                agent.post_interaction(**clock)  # which updates the weights when that is due

            for callback in callbacks:
                callback(progress.transitions)
            if self.stop.signal:
                break

    def _callbacks(self, path: Path, stack: contextlib.ExitStack) -> list[Callback]:
        """Opens the run's files. When the stack unwinds, it saves the agent and closes them."""
        settings, agent, start = self._settings, self.agent, self.progress.transitions
        end = start + len(self._timesteps) * self.env.num_envs
        writes, saves = self._intervals["write"], self._intervals["checkpoint"]
        callbacks: list[Callback] = []

        dashboards = stack.enter_context(Dashboards(path, settings, bool(writes), start))
        track = (lambda tag, values: agent.tracking_data[tag].extend(values)) if writes else None
        self._episodes = episodes = EpisodeLog(path / folder.EPISODES, self.env.num_envs, track)
        stack.callback(episodes.close)
        saver = checkpoints.Checkpoints(path, agent, self.progress, episodes)

        if writes:
            _track_into(dashboards, agent)

            def write(transitions: int) -> None:
                episodes.write()
                agent.write_tracking_data(timestep=transitions, timesteps=end)
                dashboards.write(transitions)

            callbacks.append(Every(writes, write, start, end))
        evaluations, played = None, settings.own["eval_episodes"]
        if (interval := settings.own["eval_every"]) and played:
            evaluation = Evaluation(settings, EPISODES_DURING_A_RUN if played == "auto" else played)
            evaluations = Evaluations(path, agent, evaluation, saver, dashboards, self.stop)
            last = evaluations.latest[0] if evaluations.latest else 0
            callbacks.append(Every(interval, stack.enter_context(evaluations), last, end))
        if saves:
            callbacks.append(Every(saves, lambda _: saver.save(), start, end))
        if not settings.cfg["trainer"].get("disable_progressbar"):
            callbacks.append(stack.enter_context(ProgressBar(start, end, episodes, evaluations)))
        stack.callback(saver.save)
        return callbacks


def _track_into(dashboards: Dashboards, agent: Any) -> None:
    """Makes the agent track its losses, for the loop's callback to write."""
    agent.writer, agent.write_interval, agent.tracks_episodes = dashboards, sys.maxsize, False
