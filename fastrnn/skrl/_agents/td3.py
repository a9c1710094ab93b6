"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from skrl.agents.torch import td3
from torch import Tensor

from fastrnn.skrl._agents.common import exploration
from fastrnn.skrl._agents.common.settings import read
from fastrnn.skrl._agents.off_policy.agent import Losses, OffPolicySettings
from fastrnn.skrl._agents.off_policy.batch import ReplayBatch
from fastrnn.skrl._agents.off_policy.deterministic import DeterministicAgent
from fastrnn.skrl._compat import private


@dataclasses.dataclass(frozen=True)
class Td3Settings(OffPolicySettings):
    policy_delay: int  # the policy and the targets step once in this many critic steps
    smooth_regularization_clip: float
    noise: Any  # of the target policy, or None
    add_noise: Callable[[Tensor, Tensor], Tensor]


class TD3_RNN(DeterministicAgent, td3.TD3_RNN):
    """Recurrent TD3, with the arguments, configuration and checkpoints of skrl's agent.

    It has the shapes and the keywords of `SAC_RNN`, and adds exploration noise only in training.

    Args:
        relative_noise: whether the noises and the smoothing clip are measured in half ranges of
            each action. By default they are in the actions' own units.

    Example:
        >>> from fastrnn.skrl import TD3_RNN
        >>> roles = ["critic_1", "critic_2", "target_critic_1", "target_critic_2"]
        >>> models = {role: Critic() for role in roles}
        >>> models |= {"policy": DeterministicPolicy(), "target_policy": DeterministicPolicy()}
        >>> memory = RandomMemory(memory_size=1000, num_envs=env.num_envs, device=env.device)
        >>> agent = TD3_RNN(models=models, memory=memory, relative_noise=True, **spaces)
    """

    _CRITICS = ("critic_1", "critic_2")
    _WITH_TARGETS = ("policy", *_CRITICS)

    def _losses(self, batch: ReplayBatch, settings: Td3Settings) -> Losses:
        with torch.no_grad():
            actions, _ = batch.act("target_policy", lookahead=True)
            if settings.noise is not None:
                clip = settings.smooth_regularization_clip
                noise = settings.noise.sample(actions.shape).clamp(-clip, clip)
                actions = settings.add_noise(actions, noise)
            least = torch.min(*batch.target_values_of(actions))
            targets = batch.targets(least, settings.discount_factor)
        q1, q2 = batch.values()
        batch.track_values([q1, q2])
        yield {"critic": batch.mean((q1 - targets).square() + (q2 - targets).square())}

        actions, _ = batch.act()
        (q1,) = batch.values_of(actions, critics=1)
        yield {"policy": -batch.mean(q1)}

    def _settings(self) -> Td3Settings:
        exploration.stop_reads(noise := private.smoothing_noise(self))
        return read(Td3Settings, self.cfg, noise=noise, add_noise=self._add_noise)
