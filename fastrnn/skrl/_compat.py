"""All that depends on skrl's version: its signatures, its keys, and the names of its insides."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import skrl
except ImportError as error:
    raise ImportError("fastrnn.skrl needs skrl: install fastrnn with its [skrl] extra") from error

if not skrl.__version__.startswith("2."):
    raise ImportError(f"expected skrl 2.x for fastrnn.skrl, found {skrl.__version__}")

from skrl.agents.torch import Agent
from skrl.agents.torch.ppo import PPO_RNN
from skrl.utils.spaces.torch import flatten_tensorized_space, sample_space

Inputs = dict[str, Any]


class Seen(NamedTuple):
    """What an environment shows the models, under the names that they know it by."""

    observations: Tensor
    states: Tensor | None  # privileged


@dataclasses.dataclass(frozen=True)
class PpoSettings:
    rollouts: int
    learning_epochs: int
    mini_batches: int
    discount_factor: float
    gae_lambda: float
    ratio_clip: float
    value_clip: float  # off unless positive
    grad_norm_clip: float  # likewise
    kl_threshold: float  # off if 0
    entropy_loss_scale: float
    value_loss_scale: float
    time_limit_bootstrap: bool
    mixed_precision: bool
    rewards_shaper: Callable[[Tensor, int, int], Tensor] | None


def act(model: Any, inputs: Inputs, role: str) -> tuple[Tensor, dict[str, Any]]:
    """The model's result, and its other outputs, with `log_prob` among those of a policy."""
    result, outputs = model.act(inputs, role=role)
    return result, outputs


def init_state_dict(
    model: Any,
    stock: Callable[..., None],
    states: Callable[[int], list[Tensor]],
    inputs: Inputs | None,
    role: str,
) -> None:
    """Calls skrl's `init_state_dict`, with `states(rows)` added to the inputs if they have none."""
    if not inputs:
        spaces = {
            "observations": model.observation_space,
            "states": model.state_space,
            "taken_actions": model.action_space,
        }
        inputs = {
            name: flatten_tensorized_space(
                sample_space(space, backend="native", device=model.device)
            )
            for name, space in spaces.items()
        }
    if "rnn" not in inputs:
        rows = next(len(value) for value in inputs.values() if isinstance(value, Tensor))
        inputs = {**inputs, "rnn": states(rows)}
    stock(inputs, role=role)


def updating_stock_agent() -> object | None:
    """The agent of skrl's own whose update has called us, if one has."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "update" and module.startswith("skrl.agents."):
            agent: object = frame.f_locals["self"]
            return agent
        frame = frame.f_back
    return None


class PpoBase(PPO_RNN):
    """skrl's PPO_RNN: its signatures, turned into calls of the hooks at the end of this class."""

    def init(self, *, trainer_cfg: Any = None) -> None:
        super().init(trainer_cfg=trainer_cfg)
        self._start()

    def enable_training_mode(self, enabled: bool = True, *, apply_to_models: bool = False) -> None:
        changed = enabled != self._is_training
        super().enable_training_mode(enabled, apply_to_models=apply_to_models)
        if changed:
            self._restart()

    def pre_interaction(self, *, timestep: int, timesteps: int) -> None:
        self._before_step(timestep)

    def act(
        self, observations: Tensor, states: Tensor | None, *, timestep: int, timesteps: int
    ) -> tuple[Tensor, dict[str, Any]]:
        return self._act(Seen(observations, states))

    def record_transition(self, **transition: Any) -> None:
        Agent.record_transition(self, **transition)  # the statistics of episodes
        self._record(
            Seen(transition["next_observations"], transition["next_states"]),
            *(transition[name] for name in ("actions", "rewards", "terminated", "truncated")),
            (transition["timestep"], transition["timesteps"]),
        )

    def update(self, *, timestep: int, timesteps: int) -> None:
        self._learn()

    @property
    def _is_training(self) -> bool:
        return bool(self.training)

    @property
    def _settings(self) -> PpoSettings:
        names = [field.name for field in dataclasses.fields(PpoSettings)]
        return PpoSettings(*(getattr(self.cfg, name) for name in names))

    def _scaled(self, seen: Seen, train: bool = False) -> Inputs:
        """A model's inputs. With `train`, the scalers first take these rows into account."""
        extra = {"train": True} if train else {}
        return {
            "observations": self._observation_preprocessor(seen.observations, **extra),
            "states": self._state_preprocessor(seen.states, **extra),
        }

    def _store(self, seen: Seen, **others: Tensor) -> None:
        self.memory.add_samples(**seen._asdict(), **others)

    def _stored_seen(self) -> Seen:
        """Every transition's, `[rollouts * environments, ...]`."""
        return Seen(*(self.memory.tensors_view.get(name) for name in Seen._fields))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, enabled=self.cfg.mixed_precision)

    _start: Callable[[], None]
    _restart: Callable[[], None]
    _before_step: Callable[[int], None]
    _act: Callable[[Seen], tuple[Tensor, dict[str, Any]]]
    _record: Callable[..., None]
    _learn: Callable[[], None]
