"""What a Runner's configuration may hold, with its defaults, in each version of skrl."""

import dataclasses
from typing import Any

import skrl
from skrl.agents.torch import ppo, sac
from skrl.trainers.torch import sequential

_V1 = skrl.__version__.startswith("1.")


def defaults(name: str) -> dict[str, Any]:
    """Of "PPO", "SAC" or "SequentialTrainer"."""
    module, old, new = {
        "PPO": (ppo, "PPO_DEFAULT_CONFIG", "PPO_CFG"),
        "SAC": (sac, "SAC_DEFAULT_CONFIG", "SAC_CFG"),
        "SequentialTrainer": (
            sequential,
            "SEQUENTIAL_TRAINER_DEFAULT_CONFIG",
            "SequentialTrainerCfg",
        ),
    }[name]
    return dict(getattr(module, old)) if _V1 else dataclasses.asdict(getattr(module, new)())


def rename_old_keys(runner: Any, agent: dict[str, Any]) -> dict[str, Any]:
    """skrl 2 also takes an agent's options under 1.4's names, which Isaac Lab's tasks use."""
    return agent if _V1 else dict(runner._check_cfg_compatibility({"agent": agent})["agent"])
