"""`fastrnn train`: trains, saves, and evaluates an agent."""

import contextlib
import shlex
import time
from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import EPISODES, RECIPES, episodes, folder, overrides, refusing, tasks
from fastrnn._cli.eval import report
from fastrnn._cli.settings import SECTION, Settings
from fastrnn._cli.training import Training
from fastrnn._files import write_whole
from fastrnn._layers import Layer
from fastrnn._layers.torch_layer import serving
from fastrnn.skrl._agents.common.schedules import optimizers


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
                if given := [name for name, value in flags.items() if value is not None]:
                    flag = f"--{given[0].replace('_', '-')}"
                    raise ValueError(
                        f"--resume keeps a run's settings and folder: leave out {flag}"
                    )
                settings = folder.settings(resume)
                settings.set_budget(transitions, timesteps)
                stack.enter_context(folder.locked(path := resume))
                training = Training(settings, device, resume)
            else:
                if out := flags.pop("out"):
                    folder.check_unused(out)
                settings = _new_settings(transitions, timesteps, **flags)
                training = Training(settings, device, None)
                settings.refuse_idle_keys()
                name = f"{settings.agent.lower()}-{settings.cell}-seed{settings.cfg['seed']}"
                stack.enter_context(folder.locked(path := out or folder.numbered(name)))
                folder.check_unused(path)  # again, now that no other run can begin there
        write_whole(path / folder.CONFIGURATION, settings.as_yaml())
        _train(training, settings, path)
    report(settings, training.agent, EPISODES)
    return training.stopped_by and 128 + training.stopped_by


def _new_settings(
    transitions: int | None,
    timesteps: int | None,
    agent: str | None,
    cell: str | None,
    env: str | None,
    seed: int | None,
    config: Path | None,
    num_envs: int | None,
    set: list[str] | None,
) -> Settings:
    flags = {f"{SECTION}.env": env, f"{SECTION}.num_envs": num_envs, "seed": seed}
    changes = [*map(overrides.read, set or ()), *(x for x in flags.items() if x[1] is not None)]
    settings = Settings(config or RECIPES / f"{agent or 'ppo'}.yaml", changes)
    if agent and agent.upper() != settings.agent:
        raise ValueError(f"--agent is {agent}, but {config} is for {settings.agent}: leave one out")
    if cell and cell != settings.cell:
        settings.set_cell(cell)
    settings.set_budget(transitions, timesteps)
    with contextlib.closing(tasks.bare(settings.own["env"], settings.own["env_kwargs"])) as task:
        settings.fit_to(task)
    return settings


def _train(training: Training, settings: Settings, path: Path) -> None:
    """Runs the training, and tells the user what it does."""
    agent, env, progress = training.agent, training.env, training.progress
    layers = "no recurrent" if settings.cell == "none" else settings.cell.upper()
    task = settings.own["env"] or "a pendulum that hides its velocity"
    print(title := f"{settings.agent} with {layers} layers, on {task}")
    steps = agent.policy.sequence_length
    backends = (
        serving(m, steps, env.num_envs) for m in agent.policy.modules() if isinstance(m, Layer)
    )
    print(f"device: {env.device}, backend: {next(backends, 'none')}")

    if unused := [key for key in ("directory", "experiment_name") if settings.experiment.get(key)]:
        print(f"saving to {path}: --out takes the place of agent.experiment.{unused[0]}")

    before, start = progress.transitions, time.perf_counter()
    training.run(path)
    seconds = time.perf_counter() - start
    print(f"trained on {progress.transitions - before:,} transitions in {seconds:.0f} s")
    if training.stopped_by:
        print(f"interrupted: go on with `fastrnn train --resume {shlex.quote(str(path))}`")
    elif not any(optimizer.state for optimizer in optimizers(agent).values()):
        print("nothing was learnt: the first update needs more --transitions")
    episodes.plot(path / folder.EPISODES, title, path / folder.CURVE)
    print(f"saved {path / folder.LATEST} and {path / folder.CURVE}")
