"""`fastrnn train`: trains, saves, and evaluates an agent."""

import contextlib
import io
import shlex
import signal
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import fastrnn
from fastrnn import _ops
from fastrnn._cli import EPISODES, RECIPES, folder, refusing, tasks
from fastrnn._cli.eval import load, report
from fastrnn._cli.monitor import Monitor, Stopped
from fastrnn._cli.schedule import Schedule, optimizers
from fastrnn._cli.settings import Settings
from fastrnn._files import write_whole

_CHECKPOINTS, _TENSORBOARD_POINTS = 10, 100  # in a run, unless the configuration has intervals


def run(
    resume: Path | None,
    transitions: int | None,
    timesteps: int | None,
    device: torch.device | None,
    **flags: Any,
) -> int:
    device = device or tasks.default_device()
    with contextlib.ExitStack() as stack:
        with refusing():
            if resume:
                _refuse_changes(flags)
                folder.check_holds_a_run(resume)
                stack.enter_context(folder.locked(resume))
                path, (settings, _, progress) = resume, load(resume, device)
                settings.set_budget(transitions, timesteps)
                training = _Training(settings, device, progress.transitions)
                training.agent.load(resume / folder.LATEST)
            else:
                if out := flags.pop("out"):
                    folder.check_unused(out)
                settings = _new_settings(transitions, timesteps, **flags)
                training = _Training(settings, device)
                name = f"{settings.agent.lower()}-{settings.cell}-seed{settings.cfg['seed']}"
                path = out or folder.numbered(name)
                stack.enter_context(folder.locked(path))
                folder.check_unused(path)  # again, now that no other run can begin there
        settings.save(path / folder.CONFIGURATION)
        status = training.run(path)
    report(settings, training.agent, EPISODES)
    return status


def _refuse_changes(flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if value is not None:
            raise ValueError(f"--resume keeps a run's settings and folder: leave out --{name}")


def _new_settings(
    transitions: int | None,
    timesteps: int | None,
    agent: str | None,
    cell: str | None,
    env: str | None,
    seed: int | None,
    config: Path | None,
) -> Settings:
    settings = Settings(config or RECIPES / f"{agent or 'ppo'}.yaml")
    if agent and agent.upper() != settings.agent:
        raise ValueError(f"--agent is {agent}, but {config} is for {settings.agent}: leave one out")
    if env is not None:
        settings.own["env"] = env
    if seed is not None:
        settings.cfg["seed"] = seed
    if cell and cell != settings.cell:
        settings.set_cell(cell)
    settings.set_budget(transitions, timesteps)
    settings.fit_to(tasks.action_space(settings.own["env"]))
    return settings


class _Training:
    """Building one checks everything, and writes nothing."""

    def __init__(self, settings: Settings, device: torch.device, done: int = 0) -> None:
        self._settings, count = settings, settings.own["num_envs"]
        timesteps = (settings.transitions - done) // count
        if timesteps < 1:
            raise ValueError(
                f"the run has trained on {done:,} transitions already: give --transitions "
                f"{done + count} or more"
            )
        self._intervals = (
            settings.interval("write", _TENSORBOARD_POINTS),
            settings.interval("checkpoint", _CHECKPOINTS),
        )
        # A resumed run meets new episodes, and its policy is past acting at random.
        seed = (settings.cfg["seed"] + done) % 2**32
        self._env = settings.environments(count, device, seed)
        changes = {"random_timesteps": 0} if done else {}
        self._runner = settings.runner(self._env, timesteps, **changes)
        self.agent = self._runner.agent
        if reason := self.agent._why_untrainable(count):
            raise ValueError(reason)
        self._monitor = Monitor(self.agent, self._env, Schedule(self.agent, settings.own))

    def run(self, path: Path) -> int:
        """Returns the command's exit status."""
        settings, progress, status = self._settings, self._monitor.progress, 0
        layers = "no recurrent" if settings.cell == "none" else settings.cell.upper()
        task = settings.own["env"] or "a pendulum that hides its velocity"
        title = f"{settings.agent} with {layers} layers, on {task}"
        print(title)
        print(f"device: {self._env.device}, backend: {_backend(self.agent.policy, self._env)}")

        self._write_events_to(path)
        before, start = progress.transitions, time.perf_counter()
        try:
            with self._monitor.following(path, settings.transitions, self._intervals[1]):
                self._runner.run()
        except (Stopped, KeyboardInterrupt) as stop:
            print(f"interrupted: go on with `fastrnn train --resume {shlex.quote(str(path))}`")
            status = 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
        finally:
            if self.agent.write_interval:
                self.agent.writer.close()
            self._env.close()
        seconds = time.perf_counter() - start
        print(f"trained on {progress.transitions - before:,} transitions in {seconds:.0f} s")
        if not status and not any(optimizer.state for optimizer in optimizers(self.agent)):
            print("nothing was learnt: the first update needs more --transitions")
        _plot(folder.curve(path), title, path / folder.CURVE)
        print(f"saved {path / folder.LATEST} and {path / folder.CURVE}")
        return status

    def _write_events_to(self, path: Path) -> None:
        """With transitions for TensorBoard's steps, so that a resumed run continues its curves."""
        agent, write = self.agent, self.agent.write_tracking_data
        agent.experiment_dir, agent.write_interval = str(path), self._intervals[0]
        agent.write_tracking_data = lambda timestep, timesteps: write(
            timestep=self._monitor.progress.transitions, timesteps=self._settings.transitions
        )
        agent.init()


def _backend(policy: torch.nn.Module, env: Any) -> str:
    """The one that serves the policy's first recurrent layer in training."""
    for rnn in policy.modules():
        if isinstance(rnn, (fastrnn.LSTM, fastrnn.GRU, fastrnn.RNN)):
            steps = policy.get_specification()["rnn"]["sequence_length"]  # type: ignore[operator]
            x = torch.zeros(env.num_envs, steps, rnn.input_size, device=env.device)
            call = rnn._call(rnn.all_weights[0], x, None, None, rnn._zeros(x, env.num_envs))
            return _ops.serving(rnn.backend, call)
    return "none"


def _plot(curve: list[tuple[int, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve], marker=".")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="transitions", ylabel="mean return while exploring")
    axes.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), dpi=120)
    write_whole(path, image.getvalue())
