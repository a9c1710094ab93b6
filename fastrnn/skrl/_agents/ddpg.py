"""Deep deterministic policy gradient (Lillicrap et al., 2015)."""

import torch
from skrl.agents.torch import ddpg

from fastrnn.skrl._agents.off_policy.agent import Losses, OffPolicySettings
from fastrnn.skrl._agents.off_policy.batch import ReplayBatch
from fastrnn.skrl._agents.off_policy.deterministic import DeterministicAgent


class DDPG_RNN(DeterministicAgent, ddpg.DDPG_RNN):
    """Recurrent DDPG, with the arguments, configuration and checkpoints of skrl's agent.

    It has the shapes and the keywords of `TD3_RNN`, and adds exploration noise only in training.

    Example:
        >>> from fastrnn.skrl import DDPG_RNN
        >>> models = {"critic": Critic(), "target_critic": Critic()}
        >>> models |= {"policy": DeterministicPolicy(), "target_policy": DeterministicPolicy()}
        >>> memory = RandomMemory(memory_size=1000, num_envs=env.num_envs, device=env.device)
        >>> agent = DDPG_RNN(models=models, memory=memory, **spaces)
    """

    _CRITICS = ("critic",)
    _WITH_TARGETS = ("policy", "critic")

    def _losses(self, batch: ReplayBatch, settings: OffPolicySettings) -> Losses:
        with torch.no_grad():
            actions, _ = batch.act("target_policy", lookahead=True)
            (values,) = batch.target_values_of(actions)
            targets = batch.targets(values, settings.discount_factor)
        (q,) = batch.values()
        yield {"critic": batch.mean((q - targets).square())}

        actions, _ = batch.act()
        (q,) = batch.values_of(actions)
        batch.track_values([q])
        yield {"policy": -batch.mean(q)}
