"""The settings with which the agents learn, and the agents that they make."""

import dataclasses
from typing import Any

import gymnasium
import torch
from skrl.memories.torch import RandomMemory
from skrl.resources.preprocessors.torch import RunningStandardScaler

from fastrnn._cli import networks
from fastrnn.skrl import PPO_RNN, SAC_RNN
from fastrnn.skrl._compat import api


@dataclasses.dataclass(frozen=True)
class Recipe:
    agent: str
    environments: int
    timesteps: int
    hidden: int
    cfg: dict[str, Any]  # in skrl 2's keys
    cell: str | None = "lstm"  # None leaves the networks without memory

    def but(self, **cfg: Any) -> "Recipe":
        return dataclasses.replace(self, cfg=self.cfg | cfg)


PPO = Recipe(
    "ppo",
    environments=32,
    timesteps=15_360,
    hidden=32,
    cfg={
        # The pendulum's episodes all start together. A rollout shorter than one would often show
        # nothing but balancing, and the policy would unlearn the swing up.
        "rollouts": 256,
        "learning_epochs": 6,
        "mini_batches": 8,
        "discount_factor": 0.95,
        "gae_lambda": 0.9,
        "time_limit_bootstrap": True,
        "value_clip": 0,
        "value_loss_scale": 2.5,
        "entropy_loss_scale": 0.01,
        "learning_rate": 5e-3,
    },
)
SAC = Recipe(
    "sac",
    environments=8,
    timesteps=5_000,
    hidden=64,
    cfg={
        "batch_size": 32,
        "learning_starts": 200,
        "discount_factor": 0.95,
        "polyak": 0.01,
        "learning_rate": 3e-3,
        "rewards_shaper": lambda rewards, timestep, timesteps: 0.1 * rewards,
    },
)
# Half as long again: now and then a run is still learning the swing up at 500,000 transitions.
FOR_THE_PENDULUM = {"ppo": dataclasses.replace(PPO, timesteps=23_040), "sac": SAC}
# A starting point for any other task: a longer horizon, and smaller steps.
FOR_OTHER_TASKS = {
    "ppo": dataclasses.replace(PPO, environments=16, timesteps=6_208).but(
        rollouts=64,
        learning_epochs=8,
        mini_batches=4,
        discount_factor=0.99,
        ratio_clip=0.1,
        entropy_loss_scale=0.005,
        learning_rate=2e-3,
    ),
    "sac": SAC.but(discount_factor=0.98),
}


def build(recipe: Recipe, env: Any, kind: type | None = None) -> Any:
    """`kind` takes the place of our agent's class."""
    cfg: dict[str, Any] = {"experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    cfg |= recipe.cfg
    cfg |= _scaler("observation", env.observation_space, env.device)
    sizes = env, recipe.cell, recipe.hidden
    continuous = isinstance(env.action_space, gymnasium.spaces.Box)
    models: dict[str, Any]
    if recipe.agent == "ppo":
        if not continuous and not isinstance(env.action_space, gymnasium.spaces.Discrete):
            raise ValueError(f"expected Box or Discrete actions for PPO, found {env.action_space}")
        policy = networks.Gaussian if continuous else networks.Categorical
        models = {"policy": policy(*sizes), "value": networks.Value(*sizes)}
        kind, memory_size = kind or PPO_RNN, cfg["rollouts"]
        epochs = max(recipe.timesteps // memory_size, 1) * cfg["learning_epochs"]
        cfg |= _scaler("value", 1, env.device) | {
            "learning_rate_scheduler": torch.optim.lr_scheduler.PolynomialLR,  # linearly to 0
            "learning_rate_scheduler_kwargs": {"total_iters": epochs},
        }
    else:
        if not continuous:
            raise ValueError(f"expected Box actions for SAC, found {env.action_space}: use PPO")
        roles = ("critic_1", "critic_2", "target_critic_1", "target_critic_2")
        models = {"policy": networks.Squashed(*sizes)} | {r: networks.Critic(*sizes) for r in roles}
        kind, memory_size = kind or SAC_RNN, min(max(recipe.timesteps, 64), 100_000)
    return kind(
        models=models,
        memory=RandomMemory(memory_size=memory_size, num_envs=env.num_envs, device=env.device),
        observation_space=env.observation_space,
        action_space=env.action_space,
        device=env.device,
        cfg=api.write_configuration(cfg),
    )


def _scaler(name: str, size: Any, device: torch.device) -> dict[str, Any]:
    return {
        f"{name}_preprocessor": RunningStandardScaler,
        f"{name}_preprocessor_kwargs": {"size": size, "device": device},
    }
