"""An agent's memory, scalers and settings, and its gradient steps as graphs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from skrl import config
from torch import Tensor

from fastrnn._rl import sigterm
from fastrnn._rl.graphs import CudaGraph, Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import OptimizerSteps, updating
from fastrnn.skrl._agents.common import scalers, settings
from fastrnn.skrl._agents.common.checkpoints import Checkpoints
from fastrnn.skrl._agents.common.statistics import Statistics
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs, Observed

Report = TypeVar("Report")
_LARGEST_HEAP_BLOCK = 31 << 20  # bytes; glibc learns nothing from one of 32 MiB or more


class AgentBase(Checkpoints, Statistics, api.Adapter):
    """Comes before skrl's agent among the bases, whose constructor makes the optimizers."""

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        if cuda_graph not in ("auto", True, False):
            raise ValueError(
                f"expected cuda_graph to be 'auto', True or False, found {cuda_graph!r}"
            )
        super().__init__(*args, **kwargs)
        self._graphs = Graphs(cuda_graph, self.device)
        self._optimizer_steps = OptimizerSteps(self.device, config.torch.world_size)
        self._add_extras_to_checkpoints()
        if self.device.type == "cpu":
            # glibc hands free memory back to the system above twice the largest block yet freed, so
            # each gradient step would fault its pages in anew. This one is never touched.
            torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8, device="cpu")

    def _graphed(self, name: str, step: Callable[..., Report]) -> Callable[..., Report]:
        """`step`, which takes one gradient step, as a graph if it can be. Good for one update."""
        optimizers, steps = list(self._schedules.optimizers().values()), self._optimizer_steps
        steps.adopt(optimizers)

        # Between two replays only schedulers run, so the models need no second look.
        @functools.cache
        def lasting_conditions() -> Conditions:
            held = self._training_conditions(*self.models)
            held.add_tensors("an optimizer's state", steps.tensors(optimizers))
            return held

        def conditions() -> Conditions:
            return Conditions(lasting_conditions() + steps.settings(optimizers))

        def eager_step(*arguments: Any) -> Report:
            lasting_conditions.cache_clear()
            with torch.enable_grad(), updating(self.scaler):
                return step(*arguments)

        def graphed_step(*arguments: Any) -> Report:
            steps.send_rates()
            with sigterm.postponed():
                return self._graphs.call(name, conditions, eager_step, *arguments)

        return graphed_step

    def _training_conditions(self, *roles: str) -> Conditions:
        held = self._conditions(*roles)
        held.add_tensors("the memory", self.memory.tensors_view.values())
        return held

    def _conditions(self, *roles: str) -> Conditions:
        held = Conditions([("mixed_precision", self._common.mixed_precision)])
        held.add_modules([*map(self.models.get, roles), *self._scalers()])
        return held

    def _allocate(self, dtype: torch.dtype = torch.float32, **sizes: Any) -> None:
        for name, size in sizes.items():
            if size is not None and name not in self.memory.tensors:
                shaped = isinstance(size, torch.Size)
                self.memory.create_tensor(name=name, size=size, dtype=dtype, keep_dimensions=shaped)

    def _stored(self, name: str, positions: Tensor | slice) -> Tensor:
        """The transitions at `positions` of the flat memory."""
        flat: Tensor = self.memory.tensors_view[name]
        return flat[positions] if isinstance(positions, slice) else flat.index_select(0, positions)

    def _stored_observed(self, positions: Tensor | slice) -> Observed:
        names = [name for name in api.OBSERVED if name in self.memory.tensors]
        return {name: self._stored(name, positions) for name in names}

    def _scaled(self, observed: Observed, train: bool = False) -> Inputs:
        """With `train`, the scalers first take these rows into account."""
        own = {name: getattr(self, f"_{api.OBSERVED[name][1]}") for name in observed}
        for name, x in observed.items() if train else ():
            scalers.learn(own[name], scalers.without_outliers(own[name], x))
        return {name: own[name](x) for name, x in observed.items()}

    def _scalers(self) -> list[Any]:
        names = (*(scaler for _, scaler in api.OBSERVED.values()), "value_preprocessor")
        return [getattr(self, f"_{name}", None) for name in names]

    def _autocast(self) -> torch.autocast:
        # A graph has to cast the weights again at each replay.
        return torch.autocast(self._device_type, None, self._common.mixed_precision, False)

    @property
    def _common(self) -> settings.Settings:
        return settings.read(settings.Settings, self.cfg)
