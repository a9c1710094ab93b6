"""skrl's checkpoints, written whole or not at all, and checked before any of one is loaded.

The file is skrl's dictionary with one more entry, which skrl's own agents pass over:

    "fastrnn": {"format": 1, "schedulers": {name: {"kind", "state"}}, "log_entropy_coefficient"}
"""

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from skrl.agents.torch import Agent
from torch import nn

from fastrnn import _files
from fastrnn._rl import sigterm
from fastrnn.skrl._agents.common import checkpoint_files, schedules
from fastrnn.skrl._agents.common.checkpoint_files import File
from fastrnn.skrl._compat import api

_EXTRAS, _FORMAT = "fastrnn", 1


class Checkpoints(Agent):
    _just_loaded = False

    def save(self, path: File) -> None:
        """Saves the agent. If that is interrupted, an earlier file stays whole."""
        if not isinstance(path, (str, os.PathLike)):
            super().save(path)
            return
        target = Path(path).resolve()
        with sigterm.postponed(), tempfile.TemporaryDirectory(dir=target.parent) as folder:
            super().save(str(Path(folder, target.name)))
            _files.publish(Path(folder, target.name), target)

    def write_checkpoint(self, timestep: int, timesteps: int) -> None:
        own, checkpoints = self.experiment_dir, Path(self.experiment_dir, "checkpoints")
        checkpoints.mkdir(parents=True, exist_ok=True)
        with sigterm.postponed(), tempfile.TemporaryDirectory(dir=checkpoints) as folder:
            Path(folder, "checkpoints").mkdir()
            self.experiment_dir: str = folder
            try:
                super().write_checkpoint(timestep=timestep, timesteps=timesteps)
            finally:
                self.experiment_dir = own
            for draft in Path(folder, "checkpoints").iterdir():
                target = checkpoints / draft.name
                if target.exists() and target.stat().st_mtime_ns != self._written.get(target):
                    checkpoint_files.set_aside(target)
                _files.publish(draft, target)
                self._written[target] = target.stat().st_mtime_ns

    def load(self, path: File) -> None:
        """Loads a checkpoint of ours or of skrl's, and runs no code in it.

        One that is damaged or does not fit raises ValueError, and changes nothing.
        """
        stored = checkpoint_files.read(path, self.device)
        if not isinstance(stored, dict) or "policy" not in stored:
            found = list(stored)[:5] if isinstance(stored, dict) else type(stored).__name__
            raise ValueError(
                f"expected an agent's checkpoint with a policy in {path}, found {found}"
            )
        wanted = {name: part for name, part in self.checkpoint_modules.items() if part is not None}
        stored = api.rename_scalers(stored, wanted)
        self._schedules.before_loading()
        _load_all_or_none({name: wanted[name] for name in wanted if name in stored}, stored, path)
        self._just_loaded = True
        # What an agent that only plays has no use for is no loss; a scaler is.
        unused = [name for name in stored if name.endswith("preprocessor") and name not in wanted]
        if unused:
            warnings.warn(f"{path} holds {unused}, which this agent lacks", stacklevel=2)
        if absent := [name for name in wanted if name not in stored and name != _EXTRAS]:
            warnings.warn(f"{path} lacks {absent}, which stay as they were", stacklevel=2)

    def _get_internal_value(self, part: Any) -> Any:
        """What skrl saves of each part."""
        schedules.read_rates(vars(self).get("scheduler"))
        return super()._get_internal_value(part)

    def _add_extras_to_checkpoints(self) -> None:
        self._schedules, self._written = schedules.Schedules(self), dict[Path, int]()
        self.checkpoint_modules[_EXTRAS] = _Extras(self, self._schedules)


class _Extras:
    """What skrl's checkpoints leave out."""

    def __init__(self, agent: Any, own: schedules.Schedules) -> None:
        self._agent, self._schedules = agent, own

    def state_dict(self) -> dict[str, Any]:
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        return {
            "format": _FORMAT,
            "schedulers": self._schedules.progress(),
            "log_entropy_coefficient": None if entropy is None else entropy.detach(),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._schedules.load_progress(stored["schedulers"])
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        if entropy is not None and stored["log_entropy_coefficient"] is not None:
            entropy.detach().copy_(stored["log_entropy_coefficient"])
            self._agent._entropy_coefficient = entropy.detach().exp()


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
    elif isinstance(part, _Extras):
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
