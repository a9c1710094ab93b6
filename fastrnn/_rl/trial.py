"""Runs a model or a gradient step in two ways, compares the results, and undoes both."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Way = Callable[[], list[Tensor]]
Update = Callable[[Optimizer], list[float]]
Results = dict[str, list[Tensor]]

# Relative to a tensor's norm. A GPU may multiply in tf32, which rounds to 1e-3.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 1e-2
# A gradient's terms may cancel, so its norm counts as at least this share of the largest one's.
_GRADIENT_FLOOR = 1e-2


def discrepancy(model: nn.Module, stock: Way, ours: Way) -> str | None:
    """Returns what differs between two ways of calling `model`, or None. An error counts too."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def differentiated(way: Way) -> Results:
        outputs = way()
        flat = torch.cat([output.flatten() for output in outputs])
        direction = torch.arange(len(flat), dtype=flat.dtype, device=flat.device).cos()
        gradients = torch.autograd.grad(flat, weights, direction, materialize_grads=True)
        return {"outputs": [output.detach() for output in outputs], "gradients": list(gradients)}

    return _difference(model, lambda: differentiated(stock), lambda: differentiated(ours))


def step_discrepancy(
    model: nn.Module, optimizer: Optimizer, stock: Update, ours: Update
) -> str | None:
    """Returns what differs between two ways of taking gradient steps, or None.

    Each way is given a stand-in for `optimizer`, and returns the numbers that it would log.
    """
    weights = list(model.parameters())

    def recorded(update: Update) -> Results:
        recorder, before = _Recorder(optimizer), [(w.detach().clone(), w.grad) for w in weights]
        try:
            model.zero_grad()
            logged = [torch.tensor(number) for number in update(recorder)]
            moves = [w.detach() - old for w, (old, _) in zip(weights, before, strict=True)]
            return recorder.results | {"logged values": logged, "weights": moves}
        finally:
            for weight, (old, gradient) in zip(weights, before, strict=True):
                weight.detach().copy_(old)
                weight.grad = gradient

    return _difference(model, lambda: recorded(stock), lambda: recorded(ours))


class _Recorder(Optimizer):
    """Records each step's gradients and rates. It changes no weight, and runs no user's hook."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__([dict(group) for group in optimizer.param_groups], {})
        self.results: Results = {"gradients": [], "sizes of gradients": [], "learning rates": []}

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            given = [weight.grad.flatten() for weight in group["params"] if weight.grad is not None]
            if given:
                size = torch.cat(given).norm()
                self.results["gradients"] += [gradient / size for gradient in given]
                self.results["sizes of gradients"].append(size)
                self.results["learning rates"].append(torch.as_tensor(group["lr"]))


def _difference(model: nn.Module, *ways: Callable[[], Results]) -> str | None:
    try:
        expected, found = (_observe(model, way) for way in ways)
        for name, tensors in expected.items():
            if not _close(tensors, found[name], _GRADIENT_FLOOR if name == "gradients" else 0):
                return f"other {name}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _observe(model: nn.Module, way: Callable[[], Results]) -> Results:
    device = next(model.parameters()).device
    with _undone(model, device), torch.enable_grad():
        results = way()
        draws = [torch.rand(4), torch.rand(4, device=device), np.random.rand(), random.random()]
        return {
            "random numbers": [torch.as_tensor(draw) for draw in draws],
            **results,
            "buffers": [buffer.clone() for buffer in model.buffers()],
            "attributes": [_counters(model)],
        }


def _numbers(model: nn.Module) -> list[tuple[dict[str, Any], str, float]]:
    """Lists the numbers in each module and in the objects that it holds, such as a schedule."""
    holders = [each for part in model.modules() for each in (part, *vars(part).values())]
    return [
        (attributes, name, value)
        for attributes in (getattr(holder, "__dict__", {}) for holder in holders)
        for name, value in attributes.items()
        if isinstance(value, (int, float))
    ]


def _counters(model: nn.Module) -> Tensor:
    """Returns the values in which a model might count its calls: numbers and lists' lengths."""
    values = [value for part in model.modules() for value in vars(part).values()]
    lengths = [len(value) for value in values if isinstance(value, (list, deque))]
    return torch.tensor([hash(number) for *_, number in _numbers(model)] + lengths)


def _close(expected: list[Tensor], found: list[Tensor], floor: float) -> bool:
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False
    norms = [float(each.double().norm()) for each in expected]
    least = floor * max(norms, default=0)
    return all(
        one.is_floating_point()
        and float((one.double() - other.double()).norm())
        <= max(norm, least) * (_CPU_TOLERANCE if one.is_cpu else _GPU_TOLERANCE)
        for one, other, norm in zip(expected, found, norms, strict=True)
        if not one.equal(other)
    )


@contextlib.contextmanager
def _undone(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undoes what the block does to the modules' attributes, buffers and the random generators."""
    kept = [(vars(module), dict(vars(module))) for module in model.modules()]
    numbers = _numbers(model)
    # A scripted module's buffers are not among its attributes.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            for attributes, values in kept:
                attributes.update(_scratch(values))
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for attributes, values in kept:
            attributes.clear()
            attributes.update(values)
        for attributes, name, number in numbers:
            if attributes.get(name) is not number:
                attributes[name] = number
        with torch.inference_mode():  # where any tensor may be written
            for buffer, before in buffers:
                buffer.copy_(before)


def _scratch(value: Any) -> Any:
    """Copies plain data. Weights and other objects, such as a simulator, are not copied."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value if value.requires_grad else value.clone()
    if isinstance(value, (np.ndarray, set, torch.Generator, np.random.Generator, random.Random)):
        return copy.deepcopy(value)
    if type(value) is tuple:
        return tuple(map(_scratch, value))
    if isinstance(value, (dict, list, deque)):
        value = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _scratch(value[key])
    return value
