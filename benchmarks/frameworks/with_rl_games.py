"""rl_games' Runner, configured as Isaac Lab configures it."""

from typing import Any
from unittest import mock

import numpy as np
import torch
from rl_games import torch_runner
from rl_games.common import a2c_common, env_configurations, vecenv
from rl_games.common.ivecenv import IVecEnv
from torch import Tensor

import fastrnn.rl_games
from benchmarks.frameworks.setups import Session, Sizes, Task, Weights, parameters

spaces = a2c_common.gym.spaces  # gym's in rl_games 1.6.1, and gymnasium's later


class Environment(IVecEnv):
    def __init__(self, *_: object, sizes: Sizes, device: str, discrete: bool, **rest: Any) -> None:
        self.task, self.discrete = Task(sizes, device), discrete

    def get_env_info(self) -> dict[str, spaces.Space]:
        sizes = self.task.sizes
        seen = spaces.Box(-np.inf, np.inf, (sizes.observations,))
        actions = spaces.Box(-1, 1, (sizes.actions,))
        actions = spaces.Discrete(sizes.actions) if self.discrete else actions
        return {"observation_space": seen, "state_space": seen, "action_space": actions}

    def reset(self) -> dict[str, Tensor]:
        return {"obs": self.task.observations, "states": -self.task.observations}

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        rewards, done = self.task.step(actions.reshape(len(actions), -1))
        return self.reset(), rewards, done, {}


vecenv.register("TASK", Environment)
env_configurations.register("task", {"vecenv_type": "TASK"})


def network(sizes: Sizes) -> dict[str, Any]:
    return {
        "name": "actor_critic",
        "mlp": {"units": sizes.mlp, "activation": "elu", "initializer": {"name": "default"}},
        "rnn": {"name": sizes.cell, "units": sizes.hidden, "layers": sizes.layers},
    }


def configuration(sizes: Sizes, device: str, folder: str) -> dict[str, Any]:
    """Returns the `params` section of an rl_games configuration."""
    gaussian = {
        "mu_activation": "None",
        "sigma_activation": "None",
        "mu_init": {"name": "default"},
        "sigma_init": {"name": "const_initializer", "val": 0},
        "fixed_sigma": True,
    }
    return {
        "seed": 1,
        "torch_threads": 0,  # as they are
        "algo": {"name": "a2c_continuous"},
        "model": {"name": "continuous_a2c_logstd"},
        "network": network(sizes) | {"space": {"continuous": gaussian}},
        "config": {
            "name": "task",
            "env_name": "task",
            "env_config": {"sizes": sizes, "device": device, "discrete": False},
            "device": device,
            "device_name": device,
            "train_dir": folder,
            "torch_compile": False,
            "num_actors": sizes.environments,
            "horizon_length": sizes.steps,
            "seq_length": sizes.window,
            "minibatch_size": sizes.environments * sizes.steps // sizes.minibatches,
            "mini_epochs": sizes.epochs,
            "max_epochs": 3,
            "learning_rate": 1e-3,
            "lr_schedule": None,
            "reward_shaper": {"scale_value": 1.0},
            "normalize_advantage": True,
            "normalize_input": True,
            "normalize_value": True,
            "gamma": 0.99,
            "tau": 0.95,
            "e_clip": 0.2,
            "clip_value": True,
            "critic_coef": 2,
            "entropy_coef": 0.0,
            "bounds_loss_coef": 1e-4,
            "grad_norm": 1.0,
            "truncate_grads": True,
            "player": {"use_vecenv": True},
        },
    }


def central_value(params: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Returns a `central_value_config` with the agent's settings."""
    shared = "minibatch_size", "mini_epochs", "learning_rate", "clip_value", "normalize_input"
    own = {"network": network(sizes) | {"central_value": True}}
    return {key: params["config"][key] for key in shared} | own


def runner(params: dict[str, Any], ours: bool) -> torch_runner.Runner:
    built = (fastrnn.rl_games if ours else torch_runner).Runner()
    built.load({"params": params})
    return built


def weights(agent: Any) -> Weights:
    central = {"central": agent.central_value_net} if agent.has_central_value else {}
    return parameters(model=agent.model, **central)


def ready_agent(built: torch_runner.Runner) -> Any:
    agent = built.algo_factory.create(built.algo_name, base_name="run", params=built.params)
    agent.init_tensors()
    agent.obs = agent.env_reset()
    return agent


def session(sizes: Sizes, ours: bool, device: str, folder: str, **settings: Any) -> Session:
    params = configuration(sizes, device, folder)
    params["network"]["rnn"]["before_mlp"] = True
    params["config"] |= settings
    agent, batches = ready_agent(runner(params, ours)), []

    @torch.no_grad()
    def collect() -> None:
        agent.set_eval()
        batches.append(agent.play_steps_rnn())

    def update() -> None:
        with mock.patch.object(agent, "play_steps_rnn", batches.pop):
            agent.train_epoch()

    return Session(collect, update, lambda: weights(agent))
