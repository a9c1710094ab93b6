"""Recurrent models and agents for skrl 1.4.3 and 2.x. Needs the extra `fastrnn[skrl]`.

The agents' examples take `env`, `spaces` and skrl's classes as the tutorial defines them.
`GaussianPolicy`, `DeterministicPolicy`, `Value` and `Critic` stand for your own models.
"""

from fastrnn.skrl import _compat as _compat  # first, since it says what is missing
from fastrnn.skrl._agents.ddpg import DDPG_RNN
from fastrnn.skrl._agents.ppo import PPO_RNN
from fastrnn.skrl._agents.sac import SAC_RNN
from fastrnn.skrl._agents.td3 import TD3_RNN
from fastrnn.skrl._environments import wrap_env
from fastrnn.skrl._evaluation import evaluate
from fastrnn.skrl._models.recurrent import RecurrentMixin
from fastrnn.skrl._models.squashed import SquashedGaussianMixin
from fastrnn.skrl._runner.export import export_policy
from fastrnn.skrl._runner.runner import Runner

__all__ = [
    "DDPG_RNN",
    "PPO_RNN",
    "SAC_RNN",
    "TD3_RNN",
    "RecurrentMixin",
    "Runner",
    "SquashedGaussianMixin",
    "evaluate",
    "export_policy",
    "wrap_env",
]
