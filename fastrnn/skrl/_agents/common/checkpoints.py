"""Writes skrl's checkpoints whole or not at all, and checks one before it loads any part.

The file is skrl's dictionary with one more entry, which skrl's own agents pass over:

    "fastrnn": {"format": 1, "schedulers": {name: {"kind", "state"}}, "log_entropy_coefficient"}

Under `scale_actions`, that also has `"scale_actions": True`.
"""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastrnn import _files
from fastrnn._rl import sigterm
from fastrnn._torch_private import LAST_RATES
from fastrnn.skrl._agents.common import checkpoint_files, scalers, schedules
from fastrnn.skrl._agents.common.checkpoint_files import File
from fastrnn.skrl._compat import api, private
from fastrnn.skrl._models.actions import ScaledActions

_ENTRY, _FORMAT, _SCALED = "fastrnn", 1, "scale_actions"


def save(write: Callable[[Any], None], path: File) -> None:
    """Calls `write` on a temporary file, which then replaces the file at `path`."""
    if not isinstance(path, (str, os.PathLike)):
        return write(path)
    with sigterm.postponed(), _files.drafting(Path(path).resolve()) as draft:
        write(str(draft))


class Checkpoints:
    """Loads and writes an agent's checkpoints. Its `state_dict` is their entry "fastrnn"."""

    def __init__(self, agent: Any) -> None:
        self._agent, agent.checkpoint_modules[_ENTRY] = agent, self
        self._written: dict[Path, int] = {}  # when this agent wrote each file
        self._fresh: dict[Any, dict[str, Any]] = {}  # each scheduler's state when first seen
        self.resuming: dict[str, float] | None = None  # the rates that a load replaced
        self._schedulers()

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Sends skrl's periodic checkpoints to a temporary folder, and then moves them in place."""
        own = self._agent.experiment_dir
        (checkpoints := Path(own, "checkpoints")).mkdir(parents=True, exist_ok=True)
        with sigterm.postponed(), _files.drafts_in(checkpoints) as folder:
            Path(folder, "checkpoints").mkdir()
            self._agent.experiment_dir = folder
            try:
                yield
            finally:
                self._agent.experiment_dir = own
            for draft in Path(folder, "checkpoints").iterdir():
                target = checkpoints / draft.name
                if target.exists() and target.stat().st_mtime_ns != self._written.get(target):
                    checkpoint_files.set_aside(target)
                _files.publish(draft, target)
                self._written[target] = target.stat().st_mtime_ns

    def load(self, path: File) -> None:
        stored = checkpoint_files.read(path, self._agent.device)
        if not isinstance(stored, dict) or "policy" not in stored:
            found = list(stored)[:5] if isinstance(stored, dict) else type(stored).__name__
            raise ValueError(
                f"expected an agent's checkpoint with a policy in {path}, found {found}"
            )
        scaled = isinstance(entry := stored.get(_ENTRY), dict) and _SCALED in entry
        if scaled != isinstance(self._agent.policy, ScaledActions):
            raise ValueError(
                f"{path} does not fit, so nothing was loaded: its networks have other units of "
                f"action. In a Runner's configuration, set models.{_SCALED} to {scaled}"
            )
        wanted = {n: part for n, part in self._agent.checkpoint_modules.items() if part is not None}
        stored = api.rename_scalers(stored, wanted)
        rates = {name: _first_rate(o) for name, o in schedules.optimizers(self._agent).items()}
        _load_all_or_none({name: wanted[name] for name in wanted if name in stored}, stored, path)
        self.resuming = self.resuming or rates
        # An agent that only plays needs no critics or optimizers, but it does need the scalers.
        unused = [name for name in stored if name.endswith("preprocessor") and name not in wanted]
        if unused:
            warnings.warn(f"{path} holds {unused}, which this agent lacks", stacklevel=3)
        if absent := [name for name in wanted if name not in stored and name != _ENTRY]:
            warnings.warn(f"{path} lacks {absent}, which stay as they were", stacklevel=3)

    def resume(self, own_scalers: Iterable[object]) -> None:
        """Prepares a loaded agent to train: restarts NaN scalers, and warns of a changed rate."""
        scalers.restart_ruined(own_scalers)
        wanted, self.resuming = self.resuming or {}, None
        for name, optimizer in schedules.optimizers(self._agent).items():
            rate, first = float(optimizer.param_groups[0]["lr"]), _first_rate(optimizer)
            if wanted.get(name, first) != first or rate == 0 < first:
                warnings.warn(
                    f"{name} goes on with the checkpoint's learning rate, {rate:g}, and not this "
                    f"agent's, {wanted.get(name, first):g}: to change it, set it in its "
                    "param_groups after loading",
                    stacklevel=2,
                )

    def state_dict(self) -> dict[str, Any]:
        """Returns what skrl's checkpoints leave out.

        A scheduler's entry holds only what its steps have changed, since a resumed run may give
        the scheduler other settings.
        """
        progress = {}
        for name, scheduler in self._schedulers().items():
            fresh, kept = self._fresh[scheduler], ("last_epoch", LAST_RATES)
            state = {
                k: v for k, v in scheduler.state_dict().items() if k in kept or v != fresh.get(k)
            }
            progress[name] = {"kind": type(scheduler).__name__, "state": state}
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        entropy = None if entropy is None else entropy.detach()
        entry = {"format": _FORMAT, "schedulers": progress, "log_entropy_coefficient": entropy}
        return entry | ({_SCALED: True} if isinstance(self._agent.policy, ScaledActions) else {})

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        progress = stored["schedulers"]
        for name, scheduler in self._schedulers().items():
            if name in progress and progress[name]["kind"] == type(scheduler).__name__:
                state = self._fresh[scheduler] | progress[name]["state"]
                scheduler.load_state_dict(copy.deepcopy(state))
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        if entropy is not None and stored["log_entropy_coefficient"] is not None:
            entropy.detach().copy_(stored["log_entropy_coefficient"])
            setattr(self._agent, private.ENTROPY_COEFFICIENT, entropy.detach().exp())

    def _schedulers(self) -> dict[str, Any]:
        found = schedules.schedulers(self._agent)
        for scheduler in found.values():
            if scheduler not in self._fresh:
                self._fresh[scheduler] = copy.deepcopy(scheduler.state_dict())
        return found


def _first_rate(optimizer: Any) -> float:
    group = optimizer.param_groups[0]
    return float(group.get("initial_lr", group["lr"]))


def _load_all_or_none(parts: dict[str, Any], stored: dict[str, Any], path: File) -> None:
    before, name = {}, ""
    try:
        for name, part in parts.items():
            if misfit := next(_misfits(part, stored[name]), None):
                raise ValueError(misfit)
        before = {name: _copy_of_state(part) for name, part in parts.items()}
        for name, part in parts.items():
            part.load_state_dict(stored[name])
    except BaseException as error:
        for each, state in before.items():
            lenient = {"strict": False} if isinstance(parts[each], nn.Module) else {}
            parts[each].load_state_dict(state, **lenient)
        if not isinstance(error, Exception):
            raise
        cause = f"the file lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} does not fit, so nothing was loaded: in {name}, {cause}"
        ) from error
    for part in parts.values():
        if isinstance(part, nn.Module):
            part.eval()


def _copy_of_state(part: Any) -> dict[str, Any]:
    state = {k: v for k, v in part.state_dict().items() if not nn.parameter.is_lazy(v)}
    return copy.deepcopy(state)


def _misfits(part: Any, stored: Any) -> Iterator[str]:
    if not isinstance(stored, dict):
        yield f"expected a dictionary, found {type(stored).__name__}"
    elif isinstance(part, Checkpoints):
        if stored.get("format") != _FORMAT:
            yield f"expected format {_FORMAT}, found {stored.get('format')}: upgrade fastrnn"
    elif isinstance(part, torch.optim.Optimizer):
        yield from _optimizer_misfits(part, stored)
    elif isinstance(part, nn.Module):
        own = part.state_dict()
        if missing := [key for key in own if key not in stored]:
            yield f"the file lacks {missing}"
        if extra := [key for key in stored if key not in own]:
            yield f"the model lacks {extra}"
        for key in own:
            yield from _shape_misfits(key, own[key], stored[key])


def _optimizer_misfits(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> Iterator[str]:
    both = optimizer.param_groups, stored.get("param_groups", [])
    expected, found = ([len(group["params"]) for group in groups] for groups in both)
    if expected != found:
        yield f"expected groups of {expected} parameters, found {found}"
    weights, numbers = ([p for group in groups for p in group["params"]] for groups in both)
    for weight, number in zip(weights, numbers, strict=True):
        state = stored["state"].get(number, {})
        for moment in ("exp_avg", "exp_avg_sq"):
            yield from _shape_misfits(f"parameter {number}", weight, state.get(moment))


def _shape_misfits(name: str, own: Any, stored: Any) -> Iterator[str]:
    known = all(isinstance(t, torch.Tensor) and not nn.parameter.is_lazy(t) for t in (own, stored))
    if known and own.shape != stored.shape:
        yield f"expected {name} of shape {list(own.shape)}, found {list(stored.shape)}"
