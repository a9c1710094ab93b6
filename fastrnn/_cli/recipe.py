"""The models and settings with which PPO learns the built-in task."""

from typing import Any

import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, GaussianMixin, Model
from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch import Tensor, nn

import fastrnn
from fastrnn import _backends
from fastrnn.skrl import PPO_RNN, RecurrentMixin

ENVIRONMENTS = 32
TIMESTEPS = 15_360
# All episodes start together. A rollout shorter than one would often show nothing but balancing,
# and the policy would unlearn the swing up.
_ROLLOUTS = 256
_EPOCHS, _SEQUENCE_LENGTH, _HIDDEN = 6, 16, 32


class _Network(RecurrentMixin, Model):
    def __init__(self, env: Any, cell: str) -> None:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        Model.__init__(self, **spaces, device=env.device)
        RecurrentMixin.__init__(self, env.num_envs, _SEQUENCE_LENGTH)
        layer = getattr(fastrnn, cell.upper())
        self.encoder = nn.Sequential(nn.Linear(self.num_observations, 32), nn.ELU())
        self.rnn = layer(32, _HIDDEN, batch_first=True)
        self.head = nn.Sequential(nn.Linear(_HIDDEN, 64), nn.ELU(), nn.Linear(64, 1))

    def compute(self, inputs: dict[str, Any], role: str = "") -> tuple[Tensor, dict[str, Any]]:
        features, outputs = self.recur(self.rnn, self.encoder(inputs["observations"]), inputs)
        return self.head(features), outputs

    def backend(self) -> str:
        """The one that serves the layer in training."""
        x = torch.zeros(ENVIRONMENTS, _SEQUENCE_LENGTH, self.rnn.input_size, device=self.device)
        call = self.rnn._call(0, x, None, self.rnn._initial_state(x, None, batched=True))
        return _backends.serving(self.rnn.backend, call)


class Policy(GaussianMixin, _Network):
    def __init__(self, env: Any, cell: str) -> None:
        _Network.__init__(self, env, cell)
        GaussianMixin.__init__(self)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def compute(self, inputs: dict[str, Any], role: str = "") -> tuple[Tensor, dict[str, Any]]:
        mean, outputs = super().compute(inputs, role)
        return mean, {"log_std": self.log_std, **outputs}


class Value(DeterministicMixin, _Network):
    def __init__(self, env: Any, cell: str) -> None:
        _Network.__init__(self, env, cell)
        DeterministicMixin.__init__(self)


def ppo(env: Any, cell: str, timesteps: int) -> PPO_RNN:
    return PPO_RNN(
        models={"policy": Policy(env, cell), "value": Value(env, cell)},
        memory=RandomMemory(memory_size=_ROLLOUTS, num_envs=env.num_envs, device=env.device),
        observation_space=env.observation_space,
        action_space=env.action_space,
        device=env.device,
        cfg={
            "rollouts": _ROLLOUTS,
            "learning_epochs": _EPOCHS,
            "mini_batches": 8,
            "discount_factor": 0.95,
            "gae_lambda": 0.9,
            "time_limit_bootstrap": True,
            "value_clip": 0,
            "entropy_loss_scale": 0.01,
            "learning_rate": 5e-3,
            "learning_rate_scheduler": torch.optim.lr_scheduler.PolynomialLR,  # linearly to 0
            "learning_rate_scheduler_kwargs": {"total_iters": timesteps // _ROLLOUTS * _EPOCHS},
            "observation_preprocessor": RunningStandardScaler,
            "observation_preprocessor_kwargs": {
                "size": env.observation_space,
                "device": env.device,
            },
            "value_preprocessor": RunningStandardScaler,
            "value_preprocessor_kwargs": {"size": 1, "device": env.device},
            "experiment": {"write_interval": 0, "checkpoint_interval": 0},
        },
    )
