"""Distillation that calls its student once for each gradient step."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrnn._rl.adapters import decline, is_defined_with, replaced
from fastrnn.rsl_rl import _models, _versions
from fastrnn.rsl_rl._memory import Memory, parts, told
from fastrnn.rsl_rl._storage import map_steps


class Distillation(_versions.Distillation):
    """rsl_rl's Distillation, which runs the student on `gradient_length` steps in one call.

    It takes the arguments of rsl_rl's class. The student receives those steps as one batch of
    `[gradient_length * num_envs, F]`, and its recurrent module puts them back in time order.

    Example:
        From rsl_rl 3.3 on, name it in the configuration of rsl_rl's own runner:

        >>> from rsl_rl.runners import DistillationRunner
        >>> distillation_cfg["algorithm"]["class_name"] = "fastrnn.rsl_rl:Distillation"
        >>> runner = DistillationRunner(env, distillation_cfg)
    """

    gradient_length: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._serve()

    @functools.cached_property
    def _judge(self) -> _models.Judge:
        return _models.Judge()

    def _serve(self) -> None:
        _models.serve_memories(self)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Runs rsl_rl's update, and gives it several steps wherever it expects one."""
        student = _versions.student(self)
        memories = [each for each in _models.serve_memories(self) if each in student.modules()]
        if memories and (reason := self._objection(memories)):
            decline(self, "the loop over the student's steps", "rsl_rl", reason)
            memories = []
        if not memories:
            return super().update(*args, **kwargs)
        storage, length, loss = self.storage, self.gradient_length, self.loss_fn
        sizes: list[int] = []

        def pieces() -> Iterator[Any]:
            """Yields one epoch's pieces. A gradient step may take pieces from several epochs."""
            before, steps = sum(sizes), storage.num_transitions_per_env
            cuts = [0, *range(length - before % length, steps, length), steps]
            for start, stop in itertools.pairwise(cuts):
                sizes.append(stop - start)
                # rsl_rl steps the optimizer when `gradient_length` divides its count of batches.
                self.gradient_length = len(sizes) + 1 if (before + stop) % length else 1
                yield _piece(storage, slice(start, stop), tell)

        def summed_loss(actions: Tensor, targets: Tensor) -> Any:
            steps = sizes[-1]
            if loss in (functional.mse_loss, functional.huber_loss):  # these are means
                return steps * loss(actions, targets)
            return sum(map(loss, actions.chunk(steps), targets.chunk(steps)))

        with (
            told(memories) as tell,
            replaced(storage, generator=pieces),
            replaced(self, gradient_length=length, loss_fn=summed_loss),
        ):
            result = super().update(*args, **kwargs)
        _versions.losses(result)["behavior"] *= len(sizes) / sum(sizes)  # to a mean over steps
        return result

    def _objection(self, memories: list[Memory]) -> str | None:
        """Returns why the student would learn different weights from pieces, or None."""
        if not is_defined_with(super().update, _versions.Distillation):
            return "expected rsl_rl's own update, found another"
        if not is_defined_with(self.storage.generator, _versions.RolloutStorage):
            return "expected the storage's generator to be rsl_rl's own, found another"
        student = _versions.student(self)

        def run(batches: Callable[[Any, Any], Any]) -> list[Tensor]:
            few = map_steps(self.storage, lambda x: x[:4].clone())
            few.dones.zero_()
            few.dones[0, 0] = few.dones[-1, 0] = few.dones[len(few.dones) // 2, -1] = 1
            student.reset()
            with told(memories) as tell:
                actions = [_versions.imitate(self, batch) for batch in batches(few, tell)]
            states = [getattr(memory, _versions.STATE) for memory in memories]
            final = [part for state in states if state is not None for part in parts(state)]
            return [torch.cat(actions), *final]

        found = self._judge.discrepancy(
            student,
            lambda: run(lambda few, tell: few.generator()),
            lambda: run(lambda few, tell: [_piece(few, slice(None), tell)]),
        )
        return found and f"expected the same from several steps as from single ones, found {found}"


def _piece(storage: Any, steps: slice, tell: Callable[[Tensor], None]) -> Any:
    """Returns several steps as one batch, with only the last step's `dones`.

    The `dones` of all the steps go to `tell`.
    """
    tell(done := storage.dones[steps])
    merged = map_steps(storage, lambda x: x[steps].flatten(0, 1).unsqueeze(0))
    merged.dones = done[-1:]
    return next(_versions.RolloutStorage.generator(merged))
