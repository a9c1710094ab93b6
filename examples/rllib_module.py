"""RLlib's PPO with one recurrent layer for each group of observations. Needs `ray[rllib]`.

RLlib cuts its sequences at the ends of episodes, so the layers need no mask, and no adapter.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

import fastrnn


class GroupMemories(TorchRLModule, ValueFunctionAPI):
    """`model_config["hidden"]` gives each group's LSTM its size."""

    def setup(self) -> None:
        sizes, spaces = self.model_config["hidden"], self.observation_space
        self.memories = nn.ModuleDict(
            {g: fastrnn.LSTM(spaces[g].shape[0], sizes[g], batch_first=True) for g in sizes}
        )
        self.logits = nn.Linear(sum(sizes.values()), self.action_space.n)
        self.value = nn.Linear(sum(sizes.values()), 1)

    def get_initial_state(self) -> dict[str, dict[str, np.ndarray]]:
        """Declares the states, without their batch axis."""
        return {
            group: {part: np.zeros(lstm.hidden_size, np.float32) for part in "hc"}
            for group, lstm in self.memories.items()
        }

    def _remember(self, batch: dict[str, Any]) -> tuple[Tensor, dict[str, dict[str, Tensor]]]:
        """A group's observations are `[B, T, F]`, and each of its states is `[B, H]`."""
        features, states = [], {}
        for group, lstm in self.memories.items():
            state = batch[Columns.STATE_IN][group]
            out, (h, c) = lstm(batch[Columns.OBS][group], (state["h"][None], state["c"][None]))
            features.append(out)
            states[group] = {"h": h[0], "c": c[0]}
        return torch.cat(features, dim=-1), states

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        features, states = self._remember(batch)
        return {Columns.ACTION_DIST_INPUTS: self.logits(features), Columns.STATE_OUT: states}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        features, _ = self._remember(batch)  # handed on to `compute_values`
        return {Columns.ACTION_DIST_INPUTS: self.logits(features), Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        features = self._remember(batch)[0] if embeddings is None else embeddings
        return self.value(features).squeeze(-1)


class Positions(gymnasium.ObservationWrapper):
    """CartPole without its velocities, as two groups."""

    def __init__(self, config: object = None) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        box = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = gymnasium.spaces.Dict(cart=box, pole=box)

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"cart": observation[:1], "pole": 10 * observation[2:3]}


network = {"hidden": {"cart": 16, "pole": 32}, "max_seq_len": 16}
config = (
    PPOConfig()
    .environment(Positions)
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(train_batch_size_per_learner=1024, minibatch_size=256, num_epochs=8, lr=3e-3)
    .training(lambda_=0.95, vf_loss_coeff=0.05)
    .rl_module(rl_module_spec=RLModuleSpec(GroupMemories, model_config=network))
    .debugging(seed=0)
)

if __name__ == "__main__":
    algorithm = config.build_algo()
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 30):
        print("return:", algorithm.train()["env_runners"]["episode_return_mean"])
    algorithm.stop()
