"""Recurrent models and agents for skrl 1.4.3 and 2.x. Needs the extra `fastrnn[skrl]`."""

from fastrnn.skrl import _compat as _compat  # first, since it says what is missing
from fastrnn.skrl._environments import wrap_env
from fastrnn.skrl._export import export_policy
from fastrnn.skrl._mixin import RecurrentMixin
from fastrnn.skrl._ppo import PPO_RNN
from fastrnn.skrl._runner import Runner
from fastrnn.skrl._sac import SAC_RNN
from fastrnn.skrl._squashed import SquashedGaussianMixin

__all__ = [
    "PPO_RNN",
    "SAC_RNN",
    "RecurrentMixin",
    "Runner",
    "SquashedGaussianMixin",
    "export_policy",
    "wrap_env",
]
