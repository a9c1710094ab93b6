"""Builds and trains rsl_rl's runner or ours, on whichever version is installed."""

import torch

from benchmarks.frameworks import with_rsl_rl
from benchmarks.frameworks.with_rsl_rl import MAJOR, Environment
from tests.frameworks.checks import SMALL

ROWS = (8, 3, 5)  # the layer's input in a minibatch of whole rows


def build(ours, algorithm="PPO", sizes=SMALL, env=Environment, then=None, device="cpu", **changes):
    """Each change is merged into that section if it is a dict. `then` is given the runner."""
    cfg = with_rsl_rl.configuration(sizes, algorithm)
    for key, change in changes.items():
        key = "algorithm" if key == "settings" else key
        cfg[key] = cfg.get(key, {}) | change if isinstance(change, dict) else change
        if isinstance(change, dict) and change.get("class_name") == "MLPModel":
            cfg[key] = {name: value for name, value in cfg[key].items() if "rnn" not in name}
    torch.manual_seed(0)
    runner = with_rsl_rl.runner(env(sizes, device), cfg, ours)
    if then:
        then(runner)
    return runner


def training(*arguments, **changes):
    def train(ours):
        runner = build(ours, *arguments, **changes)
        start = with_rsl_rl.weights(runner)
        runner.learn(3)
        return start, with_rsl_rl.weights(runner)

    return train


def policy(runner):
    """The module that holds the memory of the actor or the student."""
    return runner.alg.get_policy() if MAJOR >= 4 else runner.alg.policy


def memory(runner):
    """The first module that wraps a recurrent layer."""
    parts = policy(runner).modules()
    return next(part for part in parts if isinstance(getattr(part, "rnn", None), torch.nn.RNNBase))
