"""Lets a graph update rl_games' running statistics.

rl_games puts them in new tensors at each step, but a graph needs fixed addresses.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch
from rl_games.algos_torch import running_mean_std
from torch import nn

from fastrnn._rl.adapters import replaced
from fastrnn._rl.updates import Copies

_KINDS = "RunningMeanStd", "RunningMeanStdObs"


class Normalizers:
    def __init__(self) -> None:
        self._copies = Copies()
        self._plain: dict[nn.Module, nn.Module] = {}

    def prepare(self, model: Any) -> None:
        """Gives the statistics fixed addresses. Call it before an update's steps."""
        for part in _normalizers(model):
            self._copies.hold_buffers(part)
        seen = getattr(model, "running_mean_std", None)
        if not isinstance(seen, torch.jit.ScriptModule) or _kind(seen) not in _KINDS:
            self._plain = {}
            return
        # TorchScript fuses ops at run time, which hides them from `Watch`. So the graph runs a
        # plain module that shares the scripted one's buffers.
        if seen not in self._plain:
            with contextlib.redirect_stdout(io.StringIO()):
                self._plain = {seen: getattr(running_mean_std, _kind(seen))(model.obs_shape)}
        for scripted, plain in zip(seen.modules(), self._plain[seen].modules(), strict=True):
            for name, value in list(vars(plain).items()):
                if name[0] != "_" and getattr(scripted, name, value) != value:
                    setattr(plain, name, getattr(scripted, name))
            for name, buffer in scripted.named_buffers(recurse=False):
                setattr(plain, name, buffer)

    @contextlib.contextmanager
    def in_place(self, model: Any) -> Iterator[None]:
        """Wraps a step, and copies the statistics that it computes into the original buffers."""
        stand_ins = {"running_mean_std": self._plain[model.running_mean_std]} if self._plain else {}
        parts = [part for root in (model, *self._plain.values()) for part in _normalizers(root)]
        found = [(p, name, x) for p in parts for name, x in p.named_buffers(recurse=False)]
        try:
            with replaced(model, **stand_ins):
                yield
            for part, name, buffer in found:
                if getattr(part, name) is not buffer:
                    buffer.copy_(getattr(part, name).detach())
        finally:
            for part, name, buffer in found:
                setattr(part, name, buffer)


def _normalizers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if _kind(part) == _KINDS[0]]


def _kind(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)
