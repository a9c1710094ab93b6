"""The base of TD3 and DDPG, whose policies are deterministic and explore by added noise."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from fastrnn._rl.statistics import spread, spread_tags
from fastrnn.skrl._agents.common import exploration
from fastrnn.skrl._agents.off_policy.agent import OffPolicyAgent
from fastrnn.skrl._compat import api, private

_NOISE_TAGS = spread_tags("Exploration / Exploration noise")


class DeterministicAgent(OffPolicyAgent):
    def __init__(self, *args: Any, relative_noise: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        space = self.policy.action_space if self.action_space is None else self.action_space
        if not isinstance(space, gymnasium.spaces.Box):
            raise ValueError(f"expected a Box of actions for TD3 or DDPG, found {space}: use PPO")
        noise = private.exploration_noise(self)
        self._add_noise = exploration.AddNoise(space, self.device, relative_noise, noise)

    def _start(self) -> None:
        exploration.stop_reads(private.exploration_noise(self))
        super()._start()

    def _check_actions(self) -> None:
        super()._check_actions()
        self._add_noise.check()

    def _explore(self, actions: Tensor, timestep: int, timesteps: int) -> Tensor:
        if (source := private.exploration_noise(self)) is None:
            return actions
        scale = api.exploration_scale(self.cfg, timestep, timesteps)
        noise = scale * source.sample(actions.shape)
        if self.write_interval > 0:
            self._track(_NOISE_TAGS, torch.stack(spread(noise)))
        return self._add_noise(actions, noise)
