"""rsl_rl's runners and algorithms, on fastrnn's layers. Needs the extra `fastrnn[rsl-rl]`.

They give each recurrent layer whole rows of the rollout, with the first state and `done`, in place
of padded episodes or single steps. From rsl_rl 5 on, PPO's gradient steps are also CUDA graphs.

In the examples, `env` is an rsl_rl `VecEnv`, and `train_cfg` and `distillation_cfg` are the
configurations that you would give to rsl_rl's own runners.
"""

from fastrnn.rsl_rl._distillation import Distillation
from fastrnn.rsl_rl._memory import Memory as _RNN  # noqa: F401, which pickled policies name
from fastrnn.rsl_rl._ppo import PPO
from fastrnn.rsl_rl._runners import DistillationRunner, OnPolicyRunner

__all__ = ["PPO", "Distillation", "DistillationRunner", "OnPolicyRunner"]
