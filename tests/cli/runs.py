"""Makes short runs of the command, and reads their folders."""

import csv
import re
from pathlib import Path

import torch
import yaml

from fastrnn._cli import RECIPES, folder, tasks

CPU = torch.device("cpu")
RUN = Path("run")


def final_return(output):
    return float(re.fullmatch(r"return: (-?\d+\.\d)", output.splitlines()[-1])[1])


def shortened(recipe, own=None, **agent):
    """A user's copy of a recipe, which updates within eight steps of two environments."""
    cfg = yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text())
    cfg["x-fastrnn"] |= {"num_envs": 2} | (own or {})
    on_policy = {"rollouts": 4, "learning_epochs": 1, "mini_batches": 1}
    off_policy = {"learning_starts": 6, "random_timesteps": 2, "batch_size": 2}
    cfg["agent"] |= {"sequence_length": 2} | (on_policy if recipe == "ppo" else off_policy)
    cfg["agent"] |= {"experiment": {"checkpoint_interval": 4, "write_interval": 4}} | agent
    Path("mine.yaml").write_text(yaml.safe_dump(cfg))
    return "--config mine.yaml --device cpu --out run"


def stored(name="agent.pt"):
    return torch.load(RUN / name, weights_only=True)


def latest_agent():
    return folder.load(RUN, folder.settings(RUN), CPU)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def episodes(name="episodes.csv"):
    with (RUN / name).open() as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def after_steps(monkeypatch, count, action):
    """Calls `action` within the environment's step that follows `count` others."""
    step, steps = tasks._Task.step, iter(range(10**6))

    def acting(self, actions):
        if next(steps) == count:
            action()
        return step(self, actions)

    monkeypatch.setattr(tasks._Task, "step", acting)
