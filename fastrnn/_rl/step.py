"""Gradient steps that read nothing back from the device, and replay as CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastrnn import _torch_private
from fastrnn._rl import ranks, sigterm
from fastrnn._rl.flags import Flags
from fastrnn._rl.graphs import Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import FusedAdam, weights_of

Report = TypeVar("Report")


class GraphedStep:
    """Takes gradient steps, eagerly or as CUDA graphs.

    The caller writes a function that computes losses, and then calls `backward` and `optimize`. At
    the start of each update, `prepare` wraps that function into the one to call for each batch.
    """

    def __init__(self, graphs: Graphs, device: torch.device, world_size: int = 1) -> None:
        self.skipped = Flags((), device)  # whether a step's gradients have ever not been finite
        self.fused: dict[Optimizer, FusedAdam] = {}
        self._graphs, self._device, self._world_size = graphs, device, world_size

    def prepare(
        self,
        name: str,
        function: Callable[..., Report],
        optimizers: list[Optimizer],
        scaler: Any,
        conditions: Callable[[], Conditions],
    ) -> Callable[..., Report]:
        """Wraps `function` for one update, as `Graphs.call` does. `scaler` is a `GradScaler`.

        Between two calls, only the optimizers' settings and learning rates may change.
        """
        self._scaler, kept = scaler, {o: f for o, f in self.fused.items() if f.is_current()}
        self.fused = {o: kept.get(o) or FusedAdam(o) for o in filter(FusedAdam.serves, optimizers)}

        @functools.cache
        def lasting_conditions() -> Conditions:
            held, states = conditions(), [s for each in optimizers for s in each.state.values()]
            held.add_tensors("an optimizer's state", [x for s in states for x in s.values()])
            held.add_tensors("a learning rate", [x for f in self.fused.values() for x in f.rates])
            return held

        def all_conditions() -> Conditions:
            held = Conditions(lasting_conditions())
            for optimizer in optimizers:
                free = dict.fromkeys(("params", "lr") if optimizer in self.fused else ("params",))
                held += [("an optimizer's setting", g | free) for g in optimizer.param_groups]
            return held

        def eager_step(*arguments: Any) -> Report:
            lasting_conditions.cache_clear()
            try:
                with torch.enable_grad():
                    report = function(*arguments)
            except BaseException:
                if scaler.is_enabled():  # reset it, so that the next step can run
                    _torch_private.unfinished_steps_of(scaler).clear()
                raise
            scaler.update()
            return report

        def graphed_step(*arguments: Any) -> Report:
            for fused in self.fused.values():
                fused.send_rates()
            with sigterm.postponed():
                return self._graphs.call(name, all_conditions, eager_step, *arguments)

        return graphed_step

    def backward(self, losses: list[Tensor], optimizers: list[Optimizer], *shared: Tensor) -> None:
        """Gives the optimizers' weights the gradient of the losses' sum, averaged over ranks.

        The `shared` tensors are averaged in the same all-reduce, in place.
        """
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = self._scaler.scale(sum(losses[1:], losses[0]))
        if weights := weights_of(*optimizers):
            loss.backward(inputs=weights)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        ranks.average([*gradients, *shared], self._world_size)

    def optimize(self, optimizer: Optimizer, max_norm: float = 0) -> None:
        """Steps the optimizer, unless a gradient is not finite. A positive `max_norm` clips."""
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        if not weights:
            return
        scaler, fused, norm, overflow = self._scaler, self.fused.get(optimizer), None, None
        stepped = fused.twin() if fused else optimizer
        if max_norm > 0:
            scaler.unscale_(stepped)
            norm = torch.nn.utils.clip_grad_norm_(weights, max_norm)
        if not scaler.is_enabled():  # an enabled scaler skips such steps by itself
            overflow = ~(
                _norm([weight.grad for weight in weights]) if norm is None else norm
            ).isfinite()
            self.skipped.set(overflow.to(self._device))
        if fused and overflow is not None:
            vars(stepped)["found_inf"] = overflow.float()  # the kernel then skips its own step
        if fused or not overflow:  # for any other optimizer, that is a read from the device
            scaler.step(stepped)


def _norm(gradients: list[Any]) -> Tensor:
    dense = [x.coalesce().values() if x.is_sparse else x for x in gradients]
    return torch.stack(_torch_private.foreach_norm(dense)).sum()
