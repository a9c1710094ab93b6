"""What TD3 and DDPG share: a policy that draws nothing, and explores by added noise."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from fastrnn._rl.statistics import spread
from fastrnn.skrl._agents.common import exploration
from fastrnn.skrl._agents.common.statistics import spread_tags
from fastrnn.skrl._agents.off_policy.agent import OffPolicyAgent
from fastrnn.skrl._compat import api

_NOISE_TAGS = spread_tags("Exploration / Exploration noise")


class DeterministicAgent(OffPolicyAgent):
    def __init__(self, *args: Any, relative_noise: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        space = self.policy.action_space if self.action_space is None else self.action_space
        if not isinstance(space, gymnasium.spaces.Box):
            raise ValueError(f"expected a Box of actions for TD3 or DDPG, found {space}: use PPO")
        self._add_noise = exploration.AddNoise(space, self.device, relative_noise)

    def _start(self) -> None:
        for name in ("_exploration_noise", "_smooth_regularization_noise"):
            exploration.stop_reads(getattr(self, name, None))
        super()._start()

    def _check_actions(self) -> None:
        super()._check_actions()
        self._add_noise.check(self._exploration_noise)

    def _explore(self, actions: Tensor, timestep: int, timesteps: int) -> Tensor:
        if self._exploration_noise is None:
            return actions
        scale = api.exploration_scale(self.cfg, timestep, timesteps)
        noise = scale * self._exploration_noise.sample(actions.shape)
        if self.write_interval > 0:
            self._track(_NOISE_TAGS, torch.stack(spread(noise)))
        return self._add_noise(actions, noise)
