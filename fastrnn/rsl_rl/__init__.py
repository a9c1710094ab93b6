"""rsl_rl's runners and algorithms, on fastrnn's layers. Needs the extra `fastrnn[rsl-rl]`.

All run rsl_rl's own update. They change what its recurrent layers are called with: whole rows of
the rollout with their first state and `done`, in place of padded episodes or single steps.
"""

from fastrnn.rsl_rl._distillation import Distillation
from fastrnn.rsl_rl._memory import Memory as _RNN  # noqa: F401, which pickled policies name
from fastrnn.rsl_rl._ppo import PPO
from fastrnn.rsl_rl._runners import DistillationRunner, OnPolicyRunner

__all__ = ["PPO", "Distillation", "DistillationRunner", "OnPolicyRunner"]
