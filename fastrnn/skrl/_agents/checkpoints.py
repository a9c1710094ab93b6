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
from typing import IO, Any

import torch
from skrl.agents.torch import Agent
from torch import nn

from fastrnn._rl import optimizers as _optimizers
from fastrnn.skrl._compat import api

_EXTRAS, _FORMAT = "fastrnn", 1
_SCHEDULERS = ("scheduler", "policy_scheduler", "critic_scheduler")


class Checkpoints(Agent):
    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Saves the agent. If that is interrupted, an earlier file stays whole."""
        if not isinstance(path, (str, os.PathLike)):
            super().save(path)
            return
        target = Path(path).resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            super().save(str(Path(folder, target.name)))
            _publish(Path(folder, target.name), target)

    def write_checkpoint(self, timestep: int, timesteps: int) -> None:
        home = self.experiment_dir
        Path(home, "checkpoints").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=Path(home, "checkpoints")) as folder:
            Path(folder, "checkpoints").mkdir()
            self.experiment_dir: str = folder
            try:
                super().write_checkpoint(timestep=timestep, timesteps=timesteps)
            finally:
                self.experiment_dir = home
            for draft in Path(folder, "checkpoints").iterdir():
                _publish(draft, Path(home, "checkpoints", draft.name))

    def load(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Loads a checkpoint of ours or of skrl's. One that does not fit changes nothing.

        As with skrl, loading can run code in the file, so load only files that you trust.
        """
        stored = torch.load(path, map_location=self.device, weights_only=False)
        if not isinstance(stored, dict) or "policy" not in stored:
            found = list(stored)[:5] if isinstance(stored, dict) else type(stored).__name__
            raise ValueError(
                f"expected an agent's checkpoint with a policy in {path}, found {found}"
            )
        wanted = {name: part for name, part in self.checkpoint_modules.items() if part is not None}
        stored = api.rename_scalers(stored, wanted)
        shared = [name for name in wanted if name in stored]
        for name in shared:
            if misfit := next(_misfits(wanted[name], stored[name]), None):
                raise ValueError(f"{path} does not fit, so nothing was loaded: in {name}, {misfit}")

        for name in shared:
            wanted[name].load_state_dict(stored[name])
            if isinstance(wanted[name], nn.Module):
                wanted[name].eval()
        # What an agent that only plays has no use for is no loss; a scaler is.
        unused = [name for name in stored if name.endswith("preprocessor") and name not in wanted]
        if unused:
            warnings.warn(f"{path} holds {unused}, which this agent lacks", stacklevel=2)
        if absent := [name for name in wanted if name not in stored and name != _EXTRAS]:
            warnings.warn(f"{path} lacks {absent}, which stay as they were", stacklevel=2)

    def _get_internal_value(self, part: Any) -> Any:
        """What skrl saves of each part."""
        _optimizers.read_rates(getattr(self, "scheduler", None))
        return super()._get_internal_value(part)

    def _add_extras_to_checkpoints(self) -> None:
        self.checkpoint_modules[_EXTRAS] = _Extras(self)


class _Extras:
    """What skrl's checkpoints leave out."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._fresh = {
            name: copy.deepcopy(s.state_dict()) for name, s in self._schedulers().items()
        }

    def state_dict(self) -> dict[str, Any]:
        schedulers = {
            name: {"kind": type(scheduler).__name__, "state": self._progress(name, scheduler)}
            for name, scheduler in self._schedulers().items()
        }
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        entropy = None if entropy is None else entropy.detach()
        return {"format": _FORMAT, "schedulers": schedulers, "log_entropy_coefficient": entropy}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for name, scheduler in self._schedulers().items():
            saved = stored["schedulers"].get(name)
            if saved and saved["kind"] == type(scheduler).__name__:
                scheduler.load_state_dict(scheduler.state_dict() | saved["state"])
        entropy = getattr(self._agent, "log_entropy_coefficient", None)
        if entropy is not None and stored["log_entropy_coefficient"] is not None:
            entropy.detach().copy_(stored["log_entropy_coefficient"])
            self._agent._entropy_coefficient = entropy.detach().exp()

    def _progress(self, name: str, scheduler: Any) -> dict[str, Any]:
        """What stepping has changed. The rest is settings, which a resumed run may give anew."""
        fresh, now = self._fresh.get(name, {}), scheduler.state_dict()
        return {
            k: v for k, v in now.items() if k in ("last_epoch", "_last_lr") or v != fresh.get(k)
        }

    def _schedulers(self) -> dict[str, Any]:
        found = {name: getattr(self._agent, name, None) for name in _SCHEDULERS}
        return {name: scheduler for name, scheduler in found.items() if scheduler is not None}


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
        moment = stored["state"].get(number, {}).get("exp_avg", weight)
        yield from _shape_misfits(f"parameter {number}", weight, moment)


def _shape_misfits(name: str, own: Any, stored: Any) -> Iterator[str]:
    known = all(isinstance(t, torch.Tensor) and not nn.parameter.is_lazy(t) for t in (own, stored))
    if known and own.shape != stored.shape:
        yield f"expected {name} of shape {list(own.shape)}, found {list(stored.shape)}"


def _publish(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    draft.replace(target)
