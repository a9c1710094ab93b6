"""rsl_rl's runners and algorithms, on fastrnn's layers. Needs the extra `fastrnn[rsl-rl]`.

They change what the recurrent layers are called with: whole rows of the rollout with their first
state and `done`, in place of padded episodes or single steps. From rsl_rl 5 on, PPO also takes its
gradient steps as CUDA graphs.
"""

from fastrnn.rsl_rl._distillation import Distillation
from fastrnn.rsl_rl._memory import Memory as _RNN  # noqa: F401, which pickled policies name
from fastrnn.rsl_rl._ppo import PPO
from fastrnn.rsl_rl._runners import DistillationRunner, OnPolicyRunner

__all__ = ["PPO", "Distillation", "DistillationRunner", "OnPolicyRunner"]
