"""Gives the Runner and the command the parts of skrl that are private, or differ by version."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import skrl
from skrl.envs.wrappers.torch import Wrapper
from skrl.envs.wrappers.torch.gymnasium_envs import GymnasiumWrapper
from skrl.trainers.torch import sequential
from skrl.utils.runner import torch as stock

_V1 = skrl.__version__.startswith("1.")

# Keys of skrl 1.4 that Isaac Lab's tasks use, and that skrl 2 translates or drops by itself.
_V1_PPO_KEYS = {
    "lambda": 0.95,
    "clip_predicted_values": False,
    "random_timesteps": 0,
    "learning_starts": 0,
}
IGNORED_PPO_KEYS = () if _V1 else ("random_timesteps", "learning_starts")
_V1_KEYS = dict.fromkeys(("shared_state_preprocessor", "shared_state_preprocessor_kwargs"))
# skrl 2's name for each of 1.4's.
_RENAMED = {
    "lambda": "gae_lambda",
    "state_preprocessor": "observation_preprocessor",
    "state_preprocessor_kwargs": "observation_preprocessor_kwargs",
}
RATES = ("actor_learning_rate", "critic_learning_rate", "entropy_learning_rate")


class RunnerBase(stock.Runner):
    """skrl's Runner, which asks a subclass for each model, agent, memory and trainer by name."""

    _find: Callable[[str, Callable[[str], Any]], Any]  # given the name, and skrl's finder

    def _component(self, name: str) -> Any:
        return self._find(name, super()._component)


def seed_environment(env: Any, seed: int | None) -> None:
    """Sets the seed of a wrapped environment's first reset. After None, no later call sets one.

    Left alone, skrl 2 gives the seed that was set when it wrapped the environment, and 1.4 none.
    """
    while isinstance(env._env, Wrapper):
        env = env._env
    if vars(env).get("_seed") is not None:
        env._seed = seed
    elif "_seed" not in vars(env) and isinstance(env, GymnasiumWrapper):
        inner, reset, env._seed = env._env, env._env.reset, seed

        def seeded_reset(**arguments: Any) -> Any:
            inner.reset, first, env._seed = reset, env._seed, None
            return reset(**{"seed": first} | arguments)

        inner.reset = seeded_reset


def evaluated(source: str) -> Any:
    """Evaluates an expression of a configuration, with the names that skrl's Runner gives it."""
    return eval(source, dict(vars(importlib.import_module(stock.Runner.__module__))))


def start_training(agent: Any) -> None:
    agent.set_running_mode("train") if _V1 else agent.enable_training_mode(True)


def observed(observations: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the keywords that give an agent observations, and no privileged state."""
    keywords = {"states": observations} if _V1 else {"observations": observations, "states": None}
    return {prefix + name: value for name, value in keywords.items()}


def trainer_defaults() -> dict[str, Any]:
    if _V1:
        return dict(sequential.SEQUENTIAL_TRAINER_DEFAULT_CONFIG)
    return dataclasses.asdict(sequential.SequentialTrainerCfg())


def agent_defaults(name: str) -> dict[str, Any]:
    """Returns the keys and defaults of skrl's agent of that name, in both versions' spellings."""
    module = importlib.import_module(f"skrl.agents.torch.{name.lower()}")
    if not _V1:
        defaults = dataclasses.asdict(getattr(module, f"{name}_CFG")())
        return defaults | _V1_KEYS | (_V1_PPO_KEYS if "gae_lambda" in defaults else {})
    defaults = dict(getattr(module, f"{name}_DEFAULT_CONFIG"))
    defaults |= {new: defaults[old] for old, new in _RENAMED.items() if old in defaults}
    defaults.setdefault("learning_rate", defaults.get(RATES[0]))
    if "exploration" in defaults:
        defaults["exploration"] = defaults["exploration"] | {"noise_kwargs": {}}
        defaults |= {"exploration_noise": None, "exploration_noise_kwargs": {}}
    if "smooth_regularization_noise" in defaults:
        defaults["smooth_regularization_noise_kwargs"] = {}
    return defaults


def in_own_keys(name: str, agent: dict[str, Any]) -> dict[str, Any]:
    """Translates an agent's section into the keys of the version that is installed."""
    if not _V1:
        return agent
    agent = dict(agent)
    agent |= {old: agent.pop(new) for old, new in _RENAMED.items() if new in agent}
    rates = [key for key in RATES if key in agent_defaults(name)] or ["learning_rate"]
    if "learning_rate" in agent:
        given = agent.pop("learning_rate")
        each = given if isinstance(given, list) else [given] * len(rates)
        agent = dict(zip(rates, each, strict=False)) | agent
    if "value_clip" in agent:  # which alone turns the clipping on in skrl 2
        agent.setdefault("clip_predicted_values", agent["value_clip"] > 0)
    if noise := agent.pop("exploration_noise", None):
        constant = {"initial_scale": 1.0, "final_scale": 1.0, "timesteps": None}
        arguments = {"noise": noise, "noise_kwargs": agent.pop("exploration_noise_kwargs", {})}
        agent["exploration"] = agent.get("exploration", constant) | arguments
    return agent
