"""Finds out how an environment ends its episodes, and reads their final observations.

An agent never sees its environment, only the `infos` of each step. skrl's gymnasium wrapper hides
how the environment resets, so importing this module makes it add a key where needed.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from skrl.envs.wrappers.torch.gymnasium_envs import GymnasiumWrapper
from skrl.envs.wrappers.torch.isaaclab_envs import IsaacLabWrapper
from torch import Tensor

from fastrnn.skrl._compat.hooks import Observed

FINAL_OBS = "final_obs"  # gymnasium's key, and Isaac Lab's
SHOWS_FINAL_OBS = "shows_final_obs"  # the step's own observation is final: no reset has come yet
NONE_TRUNCATED = "none_truncated"  # no episode was truncated, so no final observation is needed
RESETS_LATE = "resets_late"  # the step after an episode's last is a reset, and no transition

_GROUPS = ("policy", "critic")  # Isaac Lab's names for the observations and the privileged states


def autoreset_mode(vector: Any) -> Any:
    # The attribute first: environments of one class can share a dictionary of metadata.
    mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
    return getattr(mode, "name", None)


def wrap_vector(env: Any, kind: type) -> None:
    """Puts a wrapper of that kind, once, between skrl's wrapper and its vector environment."""
    if isinstance(env, GymnasiumWrapper) and env._vectorized and not isinstance(env._env, kind):
        env._env = kind(env._env)


def waits_for_reset(env: Any) -> bool:
    """Recognises a single gymnasium environment, which never resets by itself."""
    has_flag = isinstance(env, GymnasiumWrapper) or hasattr(env, "_vectorized")
    return has_flag and not env._vectorized


def ignores_reset(env: Any) -> bool:
    """Tells whether the episodes go on through a `reset`: skrl resets a vector only once."""
    known = isinstance(env, (GymnasiumWrapper, IsaacLabWrapper)) and not waits_for_reset(env)
    return (known or hasattr(env, "_reset_once")) and not env._reset_once


def by_key(infos: Any) -> Mapping[str, Any]:
    """Returns a step's infos as one mapping. A list becomes an entry a row under each key."""
    if isinstance(infos, Mapping):
        return infos
    if not _has_one_for_each_row(infos):
        return {}
    return {key: [row.get(key) for row in infos] for key in set().union(*infos)}


def with_entry(infos: Any, key: str, value: Any) -> Any:
    """Returns a step's infos with one more entry. For a list, a tensor is split among the rows."""
    if not _has_one_for_each_row(infos):
        return {**infos, key: value} if isinstance(infos, Mapping) else infos
    values = value if isinstance(value, Tensor) else [value] * len(infos)
    return [{**row, key: own} for row, own in zip(infos, values, strict=True)]


def _has_one_for_each_row(infos: Any) -> bool:
    """Recognises the list of infos that gymnasium's `DictInfoToList` makes."""
    return isinstance(infos, list) and all(isinstance(row, Mapping) for row in infos)


def check_timely(infos: Any) -> None:
    if RESETS_LATE in by_key(infos):
        raise ValueError(
            "expected an environment that resets within the step, found a gymnasium vector "
            "environment that resets on the next one, which is then no transition: wrap it "
            "with fastrnn.skrl.wrap_env in place of skrl's"
        )


def allow_reset(env: Any) -> None:
    """Makes the next `reset` of a vector a real one."""
    while env is not None and ignores_reset(env):
        if "_reset_once" in vars(env):
            env._reset_once = True
        env = vars(env).get("_env", vars(env).get("env"))


def final_observations(infos: Any, following: Observed, ended: Tensor) -> Observed | None:
    """Returns the last observations of the episodes that just ended, or None if they are lost.

    `following` holds the step's observations and any privileged states, and the result has their
    shapes. Rows whose episode goes on mean nothing. `ended` is one of the step's flags.
    """
    if NONE_TRUNCATED in (infos := by_key(infos)):
        return None
    if infos.get(SHOWS_FINAL_OBS):
        return following
    if (given := infos.get(FINAL_OBS)) is None:
        return None
    rows, widths = len(ended), [x[0].numel() for x in following.values()]
    if isinstance(given, list) or getattr(given, "dtype", None) == np.object_:
        # One entry for each row, with None where the episode goes on.
        found = {i: _parts(x, widths, 1) for i, x in enumerate(given) if x is not None}
        if not found or not all(found.values()):
            return None
        places = torch.tensor(list(found))
        parts = [torch.cat(column) for column in zip(*found.values(), strict=True)]
        parts = [
            x.new_full((len(given), x.shape[1]), math.nan).index_copy_(0, places.to(x.device), x)
            for x in parts
        ]
    elif not (parts := _parts(given, widths, -1)) or len(parts[0]) < rows:
        return None
    # A trainer of several agents gives each a slice of the flags, but all of the infos.
    first = ended.storage_offset() // ended.stride(0) if len(parts[0]) > rows else 0
    pairs = zip(parts, following.items(), strict=True)
    return {
        n: x[first : first + rows].reshape(like.shape).to(like.device) for x, (n, like) in pairs
    }


def _parts(given: Any, widths: list[int], rows: int) -> list[Tensor]:
    """Flattens observations and states. Returns none unless their widths are the expected ones."""
    grouped = isinstance(given, Mapping) and [given[name] for name in _GROUPS if name in given]
    for candidates in (grouped or [], [given]):
        parts = [_flat(x, rows) for x in candidates[: len(widths)]]
        if [x.shape[1] for x in parts] == widths:
            return parts
    return []


def _flat(value: Any, rows: int) -> Tensor:
    """Lays a value out as skrl does. With -1 for `rows`, its first axis counts them."""
    if isinstance(value, Mapping):
        value = tuple(value[key] for key in sorted(value))
    if isinstance(value, tuple):
        return torch.cat([_flat(part, rows) for part in value], 1)
    x = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32))
    return x.detach().reshape(len(x) if rows < 0 else rows, -1).float()


@functools.wraps(_stock_step := GymnasiumWrapper.step)
def _labelled_step(env: Any, actions: Tensor) -> Any:
    *results, truncated, infos = _stock_step(env, actions)
    # The wrapper has just waited for the actions, so a read from the device costs little here.
    if not env._vectorized:
        label = truncated.item() and SHOWS_FINAL_OBS
    elif hasattr(env._env, "resets_ended_rows") or autoreset_mode(env._env) == "SAME_STEP":
        label = FINAL_OBS in by_key(infos) and not truncated.any() and NONE_TRUNCATED
    else:
        label = RESETS_LATE
    return *results, truncated, with_entry(infos, label, True) if label else infos


GymnasiumWrapper.step = _labelled_step
