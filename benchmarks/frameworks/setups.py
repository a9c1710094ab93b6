"""What the frameworks' set-ups have in common. It imports none of them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]


class Sizes(NamedTuple):
    environments: int
    steps: int  # of a rollout
    hidden: int
    layers: int = 1
    cell: str = "lstm"
    mlp: tuple[int, ...] = (128, 128, 128)
    observations: int = 48
    actions: int = 12
    epochs: int = 2
    minibatches: int = 4
    window: int = 4  # the steps that gradients reach, where that is not a whole rollout
    ends: float = 0.005  # the probability that a step ends an episode


class Session(NamedTuple):
    collect: Callable[[], object]
    update: Callable[[], object]
    weights: Callable[[], Weights]


class Task:
    """Rewards an action near the previous observation. It draws from a generator of its own."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        self.sizes, self.device = sizes, device
        self._generator = torch.Generator(device).manual_seed(1)
        self.observations = self._earlier = self._draw(torch.randn, sizes.observations)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns rewards and done."""
        rewards = -(actions - self._earlier[:, : self.sizes.actions]).square().mean(-1)
        self._earlier = self.observations
        self.observations = self._draw(torch.randn, self.sizes.observations)
        return rewards, self._draw(torch.rand) < self.sizes.ends

    def _draw(self, kind: Callable[..., Tensor], *shape: int) -> Tensor:
        return kind(self.sizes.environments, *shape, generator=self._generator, device=self.device)


def parameters(**models: torch.nn.Module) -> Weights:
    """Returns copies of the models' weights, by name."""
    found = torch.nn.ModuleDict(models).named_parameters()
    return {name: weight.detach().clone() for name, weight in found}


def difference(ours: Weights, stock: Weights, start: Weights) -> float:
    """Returns the distance from our weights to stock's, divided by how far stock's moved."""

    def distance(other: Weights) -> Tensor:
        return torch.cat([(stock[name] - other[name]).flatten() for name in stock]).norm()

    return float(distance(ours) / distance(start))
