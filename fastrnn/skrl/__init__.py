"""Recurrent models and agents for skrl. Needs the extra `fastrnn[skrl]`."""

from fastrnn.skrl._mixin import RecurrentMixin
from fastrnn.skrl._ppo import PPO_RNN

__all__ = ["PPO_RNN", "RecurrentMixin"]
