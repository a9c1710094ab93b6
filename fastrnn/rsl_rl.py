"""rsl_rl's `PPO` and `Distillation`, on fastrnn's layers. Needs the extra `fastrnn[rsl-rl]`.

Both run rsl_rl's own update, and only change what its storage hands to it: whole rows of the
rollout with their first state and `done`, in place of padded episodes or single steps.
"""

import importlib.metadata
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrnn._convert import convert
from fastrnn._rl.adapters import decline, objection, recurrent_layers

try:
    _found = importlib.metadata.version("rsl-rl-lib")
    import rsl_rl.algorithms
except ImportError as error:
    raise ImportError(
        "fastrnn.rsl_rl needs rsl_rl: install fastrnn with its [rsl-rl] extra"
    ) from error
_VERSION = tuple(int(number) for number in re.findall(r"\d+", _found)[:3])
if not (5,) <= _VERSION < (7,):
    raise ImportError(
        f"expected rsl-rl-lib 5.x or 6.x for fastrnn.rsl_rl, such as 5.0.1, 5.5.1 or 6.1.0, found "
        f"{_found}: install one of those, or set class_name back to 'PPO' or 'Distillation'"
    )

from rsl_rl.models import RNNModel  # noqa: E402, since older versions lack it
from rsl_rl.modules import RNN  # noqa: E402
from rsl_rl.storage import RolloutStorage  # noqa: E402

__all__ = ["PPO", "Distillation"]

_State = Tensor | tuple[Tensor, ...] | None  # each tensor is [layers, B, H]
# Their results depend on how the steps are laid out in a batch.
_LAYOUT_DEPENDENT = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class PPO(rsl_rl.algorithms.PPO):
    """Trains on whole rows, and keeps only the states that a rollout starts from."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        models = {"actor": self.actor, "critic": self.critic}
        models = {role: model for role, model in models.items() if model.is_recurrent}
        if not models:
            return
        reasons = [_objection(role, model) for role, model in models.items()]
        if type(self.storage) is not RolloutStorage:
            reasons.append(f"expected a RolloutStorage, found {type(self.storage).__name__}")
        if self.rnd and _VERSION < (6,):
            reasons.append(f"expected rsl_rl 6 with RND, found {_found}, whose RND learns padding")
        if reason := next(filter(None, reasons), None):
            decline("PPO", "rsl_rl", reason)
            return
        for model in models.values():
            _adapt(model)
        self.storage.__class__ = _Storage
        self.storage.needs_masks = any(type(model) is not RNNModel for model in models.values())
        self.storage.recurrent = self.actor.is_recurrent, self.critic.is_recurrent


class Distillation(rsl_rl.algorithms.Distillation):
    """Takes the steps between two gradient steps in one call of the student."""

    gradient_length: int
    loss_fn: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        reason = _objection("student", self.student) if self.student.is_recurrent else None
        if self.student.is_recurrent and type(self.student) is not RNNModel:
            # rsl_rl gives a student no time axis, so a model of the user's may not take one.
            reason = f"expected the student to be an RNNModel, found {type(self.student).__name__}"
        self._in_pieces = self.student.is_recurrent and not reason
        if reason:
            decline("Distillation", "rsl_rl", reason)
            return
        for model in (self.student, self.teacher):
            _adapt(model)

    def update(self) -> Any:
        """rsl_rl's loop, over pieces of several steps where it expects single ones."""
        if not self._in_pieces:
            return super().update()
        length, mean_loss = self.gradient_length, self.loss_fn
        steps = self.storage.num_transitions_per_env
        sizes: list[int] = []

        def pieces() -> Iterator[Any]:
            """One epoch. A gradient step may span several, and so take a piece from each."""
            before = sum(sizes)
            cuts = [0, *range(length - before % length, steps, length), steps]
            for start, stop in itertools.pairwise(cuts):
                sizes.append(stop - start)
                # The loop steps the optimiser when this divides its count of batches.
                self.gradient_length = len(sizes) + 1 if (before + stop) % length else 1
                done = self.storage.dones[start:stop]
                self.student.reset(hidden_state=_Rows(self.student.get_hidden_state(), done))
                yield RolloutStorage.Batch(
                    observations=self.storage.observations[start:stop],
                    privileged_actions=self.storage.privileged_actions[start:stop],
                    dones=done[-1],
                )

        def summed_loss(actions: Tensor, targets: Tensor) -> Any:
            return len(targets) * mean_loss(actions.reshape(targets.shape), targets)

        self.storage.generator, self.loss_fn = pieces, summed_loss
        try:
            result = super().update()
        finally:
            del self.storage.generator
            self.gradient_length, self.loss_fn = length, mean_loss
        losses = result[0] if isinstance(result, tuple) else result  # a tuple from rsl_rl 6 on
        losses["behavior"] *= len(sizes) / sum(sizes)  # from a mean over pieces to one over steps
        return result


def _objection(role: str, model: nn.Module) -> str | None:
    """Why a recurrent model would learn other weights from whole rows, or None."""
    layers = recurrent_layers(model)
    wrappers = [type(model.get_submodule(name.rpartition(".")[0])) for name in layers]
    if wrappers not in ([RNN], [_RNN]):
        found = ", ".join(f"{n} in {w.__name__}" for n, w in zip(layers, wrappers, strict=True))
        return f"expected the {role}'s memory in one rsl_rl.modules.RNN, found {found or 'none'}"
    for method in ("reset", "get_hidden_state"):  # episodes must start from zeros
        if getattr(type(model), method) is not getattr(RNNModel, method):
            return f"expected the {role} to inherit RNNModel.{method}, found one of its own"
    for name, part in model.named_modules():
        if isinstance(part, _LAYOUT_DEPENDENT):
            return f"expected no batch norm or dropout in the {role}, found {name}"
    ((name, layer),) = layers.items()
    return (reason := objection(layer)) and f"in the {role}'s {name}, {reason}"


def _adapt(model: Any) -> None:
    for part in model.modules():
        if type(part) is RNN and not objection(part.rnn):
            convert(part)
            part.__class__ = _RNN


def _each(state: _State, function: Callable[[Tensor], Tensor]) -> _State:
    if isinstance(state, tuple):
        return tuple(map(function, state))
    return None if state is None else function(state)


class _Rows(NamedTuple):
    """Passed in place of a state, it says that the input is whole rows, `[T, B, I]`."""

    first_state: _State
    done: Tensor  # [T, B, 1]


class _RNN(RNN):
    """Also takes whole rows. It never changes a state in place, or reads a mask on the host."""

    hidden_state: Any

    def forward(self, input: Tensor, masks: Tensor | None = None, hidden_state: Any = None) -> Any:
        if isinstance(hidden_state, _Rows):  # PPO's
            return self.rnn(input, hidden_state.first_state, hidden_state.done)[0]
        if isinstance(rows := self.hidden_state, _Rows):  # Distillation's, whose state carries on
            out, state = self.rnn(input, rows.first_state, rows.done)
            self.hidden_state = _each(state, lambda s: s.to(input.dtype))  # acting has no autocast
            return out
        return super().forward(input, masks, hidden_state)

    def reset(self, dones: Tensor | None = None, hidden_state: Any = None) -> None:
        if dones is None or hidden_state is not None:
            super().reset(dones, hidden_state)
        else:
            ended = (dones == 1).reshape(-1, 1)
            self.hidden_state = _each(self.hidden_state, lambda s: s.masked_fill(ended, 0))

    def detach_hidden_state(self, dones: Tensor | None = None) -> None:
        if dones is None:
            super().detach_hidden_state()
        else:
            ended = (dones == 1).reshape(-1, 1)
            self.hidden_state = _each(self.hidden_state, lambda s: s.detach().where(ended, s))


class _Storage(RolloutStorage):
    recurrent: tuple[bool, bool]  # whether the actor and the critic are
    needs_masks: bool  # for a model of the user's, which may tell training from acting by them

    def _save_hidden_states(self, hidden_states: tuple[_State, _State]) -> None:
        if self.step == 0:
            self.first_states = hidden_states

    def recurrent_mini_batch_generator(
        self, num_mini_batches: int, num_epochs: int = 8
    ) -> Iterator[Any]:
        count, total = num_mini_batches, self.num_envs
        if not 1 <= count <= total:
            raise ValueError(
                f"expected num_mini_batches from 1 to the {total} environments, found {count}"
            )
        if _VERSION < (5, 5, 2):  # these leave out the environments that do not fill a minibatch
            total -= total % count
        for _, index in itertools.product(range(num_epochs), range(count)):
            yield self._minibatch(slice(index * total // count, (index + 1) * total // count))

    def _minibatch(self, rows: slice) -> Any:
        def own(state: Tensor) -> Tensor:  # a copy, since autograd refuses inference mode's tensors
            return state[:, rows].clone(memory_format=torch.contiguous_format)

        done = self.dones[:, rows]
        return RolloutStorage.Batch(
            observations=self.observations[:, rows],
            actions=self.actions[:, rows],
            values=self.values[:, rows],
            advantages=self.advantages[:, rows],
            returns=self.returns[:, rows],
            old_actions_log_prob=self.actions_log_prob[:, rows],
            old_distribution_params=tuple(part[:, rows] for part in self.distribution_params),
            hidden_states=tuple(
                _Rows(_each(state, own), done) if recurrent else None
                for state, recurrent in zip(self.first_states, self.recurrent, strict=True)
            ),
            # Masks say which steps are not padding. A model without memory selects by them.
            masks=torch.ones_like(done[..., 0], dtype=torch.bool) if self.needs_masks else None,
        )
