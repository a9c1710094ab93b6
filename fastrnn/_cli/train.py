"""`fastrnn train`: trains, saves and evaluates an agent, once for each seed."""

import contextlib
import copy
import gc
import os
import shlex
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastrnn._cli import (
    EPISODES,
    RECIPES,
    checkpoints,
    folder,
    overrides,
    plot,
    recipe,
    refusing,
    tasks,
)
from fastrnn._cli.dashboards import wandb_module
from fastrnn._cli.eval import report
from fastrnn._cli.settings import SECTION, Settings
from fastrnn._cli.training import Training
from fastrnn._files import write_whole
from fastrnn._layers import Layer
from fastrnn._layers.torch_layer import serving
from fastrnn.skrl._agents.common.schedules import optimizers

_FREE_ON_RESUMING = ("transitions", "timesteps", "eval_every", "eval_episodes")


class _Plan(NamedTuple):
    """The runs of one command, whose folders are locked."""

    root: Path  # the one run's folder, or the folder of several
    runs: dict[Path, Settings]
    unfinished: list[Path]
    built: dict[Path, Training]  # the first of those, until it runs: building checks the settings


def run(resume: Path | None, device: torch.device | None, **flags: Any) -> int:
    device = device or tasks.default_device()
    with contextlib.ExitStack() as stack:
        with refusing():
            plan = (
                _resumed(stack, device, resume, flags) if resume else _new(stack, device, **flags)
            )
        for path in plan.unfinished:
            write_whole(path / folder.CONFIGURATION, plan.runs[path].as_yaml())
        means = []
        for path, settings in plan.runs.items():
            if len(plan.runs) > 1:
                gc.collect()  # the last seed's replay memory
                print(f"seed {settings.cfg['seed']}, in {path}")
            mean, signal = _complete(plan, path, device)
            if signal:
                return 128 + signal
            means += [] if mean is None else [mean]
    if len(means) > 1:
        print("the median of", ", ".join(f"{mean:.5g}" for mean in means))
        print(f"return: {statistics.median(means):.1f}")
    return 0


def _complete(plan: _Plan, path: Path, device: torch.device) -> tuple[float | None, int]:
    """Trains and evaluates one run. Returns its mean return, and any signal that has stopped it."""
    settings = plan.runs[path]
    if path in plan.unfinished:
        with refusing():
            training = plan.built.pop(path, None) or Training(settings, device, path)
        _train(training, settings, path, plan.root)
        agent, signal = training.agent, training.stop.signal
    else:
        with refusing():
            agent, signal = folder.load(path, settings, device), 0
    episodes = EPISODES if (given := settings.own["eval_episodes"]) == "auto" else given
    return report(settings, agent, episodes) if episodes else None, signal


def _new(
    stack: contextlib.ExitStack,
    device: torch.device,
    out: Path | None,
    seed: list[int] | None,
    **flags: Any,
) -> _Plan:
    """Plans new runs. It checks all the settings before it makes any folder."""
    if seed and len({*seed}) < len(seed):
        raise ValueError(f"expected each --seed once, found {seed}: a seed always gives one run")
    settings = _new_settings(seed=seed[0] if seed else None, **flags)
    each = {Path(): settings}  # by their folders within the root
    if seed and len(seed) > 1:
        each = {Path(f"{folder.SEED_PREFIX}{n}"): copy.deepcopy(settings) for n in seed}
        for number, own in zip(seed, each.values(), strict=True):
            own.cfg["seed"] = number

    def check_unused(root: Path) -> None:
        for name, own in ({Path(): None} | each).items():
            folder.check_unused(root / name, own.as_yaml() if own else None, root)

    if out:
        check_unused(out)
    wandb_module(settings)
    training = Training(next(iter(each.values())), device)
    stack.callback(training.env.close)
    settings.refuse_idle_keys()
    seeds = "seeds" if len(each) > 1 else f"seed{settings.cfg['seed']}"
    root = out or folder.numbered(f"{settings.agent.lower()}-{settings.cell}-{seeds}")
    for name in each:
        stack.enter_context(folder.locked(root / name))
    check_unused(root)  # again, now that no other run can begin there
    runs = {root / name: own for name, own in each.items()}
    return _Plan(root, runs, list(runs), {next(iter(runs)): training})


def _resumed(
    stack: contextlib.ExitStack, device: torch.device, root: Path, flags: dict[str, Any]
) -> _Plan:
    given = {name: value for name, value in flags.items() if value is not None}
    if fixed := [name.replace("_", "-") for name in given if name not in _FREE_ON_RESUMING]:
        raise ValueError(f"--resume keeps a run's settings and folder: leave out --{fixed[0]}")
    runs, unfinished = {path: folder.settings(path) for path in folder.seeds_in(root)}, []
    for path, settings in runs.items():
        settings.own |= {name: value for name, value in given.items() if name in settings.own}
        settings.set_budget(flags["transitions"], flags["timesteps"])
        wandb_module(settings)
        stack.enter_context(folder.locked(path))
        progress = checkpoints.latest_progress(path)
        if settings.timesteps_after(progress.transitions) > 0:
            unfinished.append(path)
        elif not checkpoints.later_than(path, progress):
            checkpoints.rewind(path, progress)  # a kill may have cut its last save short
    if not unfinished:
        raise ValueError(
            f"the run has trained on {progress.transitions:,} transitions already: give "
            f"--transitions {progress.transitions + settings.own['num_envs']} or more"
        )
    training = Training(runs[unfinished[0]], device, unfinished[0])
    stack.callback(training.env.close)
    return _Plan(root, runs, unfinished, {unfinished[0]: training})


def _new_settings(
    transitions: int | None,
    timesteps: int | None,
    agent: str | None,
    cell: str | None,
    seed: int | None,
    config: Path | None,
    set: list[str] | None,
    **own: Any,
) -> Settings:
    """Builds a new run's settings. `own` holds the flags that set a key of `x-fastrnn`."""
    flags = {f"{SECTION}.{key}": value for key, value in own.items()} | {"seed": seed}
    changes = [*map(overrides.read, set or ()), *(x for x in flags.items() if x[1] is not None)]
    settings = Settings(config or RECIPES / f"{agent or 'ppo'}.yaml", changes)
    if agent and agent.upper() != settings.agent:
        raise ValueError(f"--agent is {agent}, but {config} is for {settings.agent}: leave one out")
    with contextlib.closing(tasks.bare(settings.own["env"], settings.own["env_kwargs"])) as task:
        if not config:
            path = recipe.path_for(settings.agent.lower(), task)
            settings = Settings(path, [*recipe.changes_for(cell, path), *changes])
        if cell and cell != settings.cell:
            settings.set_cell(cell)
        settings.set_budget(transitions, timesteps)
        settings.fit_to(task)
    return settings


def _train(training: Training, settings: Settings, path: Path, root: Path) -> None:
    """Runs the training, and tells the user what it does."""
    agent, env, progress = training.agent, training.env, training.progress
    print(settings.title)
    steps = agent.policy.sequence_length
    backends = (
        serving(m, steps, env.num_envs) for m in agent.policy.modules() if isinstance(m, Layer)
    )
    print(f"device: {env.device}, backend: {next(backends, 'none')}")
    if unused := [key for key in ("directory", "experiment_name") if settings.experiment.get(key)]:
        print(f"saving to {path}: --out takes the place of agent.experiment.{unused[0]}")

    quoted = subprocess.list2cmdline([root]) if os.name == "nt" else shlex.quote(str(root))
    advice = f"go on with `fastrnn train --resume {quoted}`"
    before, updates, start = progress.transitions, _updates(agent), time.perf_counter()
    try:
        training.run(path)
    except OSError as error:
        raise OSError(f"{error}. No checkpoint in {path} is damaged: {advice}") from error
    seconds = time.perf_counter() - start
    if progress.transitions:  # first, since a print fails once the terminal has closed
        with refusing():
            plot.draw([plot.Group(settings, [path])], path / folder.CURVE)
    print(f"trained on {progress.transitions - before:,} transitions in {seconds:.0f} s")
    if training.stop.signal:
        print(f"interrupted: {advice}")
    elif _updates(agent) == updates:
        print("nothing was learnt: the first update needs more --transitions")
    if progress.transitions:
        print(f"saved {path / folder.LATEST} and {path / folder.CURVE}")


def _updates(agent: Any) -> float:
    states = (state for each in optimizers(agent).values() for state in each.state.values())
    return sum(float(state["step"]) for state in states)
