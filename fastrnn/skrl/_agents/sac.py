"""Soft actor-critic, with a learnt entropy coefficient (Haarnoja et al., 2018)."""

import dataclasses

import torch
from skrl.agents.torch import sac

from fastrnn.skrl._agents.common.settings import read
from fastrnn.skrl._agents.off_policy.agent import Losses, OffPolicyAgent, OffPolicySettings
from fastrnn.skrl._agents.off_policy.batch import ReplayBatch
from fastrnn.skrl._compat import api, private


@dataclasses.dataclass(frozen=True)
class SacSettings(OffPolicySettings):
    learn_entropy: bool
    entropy: float  # the target entropy if `learn_entropy`, and otherwise the coefficient


class SAC_RNN(OffPolicyAgent, sac.SAC_RNN):
    """Recurrent SAC, with the arguments, configuration and checkpoints of skrl's agent.

    It trains on batches of `[batch_size, sequence_length]` transitions. Each network starts such a
    window from its own stored state. Training waits until the memory holds a whole window.

    Args:
        models: the policy, two critics and their targets. They act on observations of
            `[num_envs, F]`, with states of `[layers, num_envs, H]`.
        time_limit_bootstrap: whether a truncated return continues with the value of the final
            observation, as it does by default. If the environment gives none, the last step's value
            is used; on skrl 1.4, only if this is True.
        burn_in: steps that are replayed without gradients before each window.
        cuda_graph: as for `PPO_RNN`.

    Example:
        >>> from fastrnn.skrl import SAC_RNN
        >>> roles = ["critic_1", "critic_2", "target_critic_1", "target_critic_2"]
        >>> models = {"policy": GaussianPolicy()} | {role: Critic() for role in roles}
        >>> memory = RandomMemory(memory_size=1000, num_envs=env.num_envs, device=env.device)
        >>> agent = SAC_RNN(models=models, memory=memory, burn_in=4, **spaces)
        >>> SequentialTrainer(env=env, agents=agent, cfg={"timesteps": 16}).train()
    """

    _CRITICS = _WITH_TARGETS = ("critic_1", "critic_2")

    def _losses(self, batch: ReplayBatch, settings: SacSettings) -> Losses:
        log_alpha = self.log_entropy_coefficient[0] if settings.learn_entropy else None
        alpha = settings.entropy if log_alpha is None else log_alpha.detach().exp()

        # One pass of the policy serves the targets, and then its own loss.
        actions, log_prob = batch.act(lookahead=True)
        with torch.no_grad():
            soft_values = torch.min(*batch.target_values_of(actions)) - alpha * log_prob
            targets = batch.targets(soft_values, settings.discount_factor)
        yield {"critic": batch.mean((torch.stack(batch.values()) - targets).square())}

        actions, log_prob = actions[:, :-1], log_prob[:, :-1]
        if batch.networks.share_weights:
            actions, log_prob = batch.act()
        values = batch.values_of(actions)
        batch.track_values(values)
        losses = {"policy": batch.mean(alpha * log_prob - torch.min(*values))}
        if log_alpha is None:
            yield losses
        else:
            yield losses | {
                "entropy": -log_alpha * (batch.mean(log_prob.detach()) + settings.entropy)
            }
            batch.track("Coefficient / Entropy coefficient", log_alpha.detach().exp())

    def _settings(self) -> SacSettings:
        if api.read_configuration(self.cfg)["learn_entropy"]:
            return read(SacSettings, self.cfg, entropy=private.target_entropy(self))
        return read(SacSettings, self.cfg, entropy=getattr(self, private.ENTROPY_COEFFICIENT))

    def _update_weights(self) -> None:
        super()._update_weights()
        if self._settings().learn_entropy:
            setattr(self, private.ENTROPY_COEFFICIENT, self.log_entropy_coefficient.detach().exp())
