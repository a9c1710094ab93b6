"""Fits a new run's networks to what its task shows: images, a mask, a critic's part, and text.

The result is written into the run's configuration, so a stored run never comes here again.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrnn._cli import images, observations
from fastrnn._cli.observations import BARE, MASK, Contents
from fastrnn.skrl._runner import models, networks
from fastrnn.skrl._runner.instantiators import STARTS_AT_ZERO

_PREVIOUS = ("previous_action", "previous_reward")
_OBSERVED = r"\b(?:OBSERVATIONS|STATES)\b"  # STATES is skrl 1.4's word
_READS_PARTS = re.compile(rf"""{_OBSERVED}\s*\[\s*(['"]|-?\d+\s*\])|\bOBSERVATION_SPACE\b""")
_READS_KEYS = re.compile(rf"""{_OBSERVED}\s*\[\s*['"]""")
_READS_COLUMNS = re.compile(rf"{_OBSERVED}\s*(\[[^],]*,[^],]*\]|\.(reshape|view|unflatten)\b)")
_COMPUTES = re.compile(rf"{_OBSERVED} *[^], \n]")  # such as OBSERVATIONS / 255
_ACTING = ("policy", "target_policy")


def fit(section: dict[str, Any], own: dict[str, Any], env: Any) -> list[str]:
    """Changes the `models` section, and settles `observations` and `action_mask` in `own`.

    `env` is one environment of the task, which this resets. Returns what to tell the user.
    """
    space, (_, info) = env.observation_space, env.reset(seed=0)
    if own[MASK] == "auto":
        own[MASK] = _mask_source(env, info)
    masked = own[MASK] in ("observation", "info")
    found = observations.contents(space, own[MASK] == "observation")
    for role, model in _models(section):
        networks.read(f"models.{role}.network", model.get("network"))  # for its checks
    if own["observations"] == "auto":
        own["observations"] = _form(section, space, found, masked)

    if own["observations"] not in ("grouped", "original"):
        if masked:
            raise ValueError(
                f"flat observations have no place for the task's {MASK}: set x-fastrnn."
                f"observations to grouped, or x-fastrnn.{MASK} to ignore"
            )
        return ["the observations stay flat, so the policy sees critic too"] * bool(
            found.privileged
        )
    shown = observations.Structured(env, own["observations"], own[MASK])
    example, _ = shown.reset(seed=0)  # which also checks the mask
    notes = [f"leaving out {leaf.name}, which is text" for leaf in found.text]
    if masked:
        notes.append(f"taking only the actions that {MASK} in the task's {own[MASK]} allows")
    if own["observations"] == "original":
        return notes + _fit_original(section, own, space, masked)
    if not _READS_KEYS.search(_inputs(section)):  # as a run's own config.yaml does already
        previous = [name for name in _PREVIOUS if own[name]]
        notes += _fit_grouped(section, shown.observation_space, example, previous)
    return notes


def _mask_source(env: Any, info: Any) -> str:
    """Finds where the task gives its mask. Some give none until their first step."""
    if not isinstance(env.action_space, (spaces.Discrete, spaces.MultiDiscrete)):
        return "auto"
    if observations.contents(env.observation_space, has_mask=True).mask:
        return "observation"
    if MASK not in info:
        *_, info = env.step(env.action_space.start)
    return "info" if MASK in info else "auto"


def _form(section: dict[str, Any], space: Any, found: Contents, masked: bool) -> str:
    """Chooses the form of observation that the networks are written for, or that the task needs."""
    inputs = _inputs(section)
    if _READS_PARTS.search(inputs):
        return "original"
    takes_image = "conv2d" in models.words(section) or "permute" in inputs
    if takes_image and not _READS_COLUMNS.search(inputs):
        return "original"
    if _COMPUTES.search(inputs):  # on columns, which must stay in their places
        return "grouped" if masked and not found.mask and len(space.shape or ()) < 2 else "flat"
    has_image = any(images.is_image(leaf.space) for leaf in found.public)
    return "grouped" if has_image or masked or found.text or found.privileged else "auto"


def _fit_original(
    section: dict[str, Any], own: dict[str, Any], space: Any, masked: bool
) -> list[str]:
    """Adapts the settings to networks that were written for the task's own spaces."""
    inputs, notes = _inputs(section), []
    has_keys = bool(_READS_KEYS.search(inputs))
    # A Tuple gains members and a vector columns, so nothing shows whether those are read.
    if isinstance(space, spaces.Dict) or not (has_keys or isinstance(space, spaces.Tuple)):
        for name in _PREVIOUS:
            if own[name] and name not in inputs:
                own[name] = False
                notes.append(f"leaving out {name}, since no network reads OBSERVATIONS[{name!r}]")
    if observations.needs_a_key(space, masked) and not has_keys:
        for _, model in _models(section):
            _replace(model, rf"{_OBSERVED}|\bOBSERVATION_SPACE\b", rf'\g<0>["{BARE}"]')
    return notes


def _fit_grouped(
    section: dict[str, Any], space: Any, example: dict[str, np.ndarray], previous: list[str]
) -> list[str]:
    """Puts an encoder for each image before each network, which then reads their features."""
    groups = {key: group for key, group in space.items() if key != MASK}
    last = previous + [MASK] * (MASK in space.spaces)
    privileged = [key for key, group in groups.items() if group.is_privileged]
    if privileged and not section.get("separate", True):  # a shared trunk would show it to both
        section["separate"] = True
        if isinstance(section.get("value"), dict) and isinstance(section.get("policy"), dict):
            section["value"] = section["value"] | {"network": section["policy"]["network"]}

    for role, model in _models(section):
        taken = [container["name"] for container in model["network"]]
        encoders, features = [], []
        for key, group in groups.items():
            if role in _ACTING and key in privileged:
                continue
            features.append(f'OBSERVATIONS["{key}"]')
            if images.is_image(group):
                name = _unused(key, taken)
                encoders += images.encoder(name, features.pop(), group, example[key])
                features.append(name)
        features += [f'OBSERVATIONS["{key}"]' for key in last]
        joined = {"name": _unused("seen", taken), "input": f"concatenate([{', '.join(features)}])"}
        _replace(model, r"\b(OBSERVATIONS|STATES)_ACTIONS\b", r"concatenate([\1, ACTIONS])")
        _replace(model, _OBSERVED, joined["name"])
        if role == "value" and encoders and model.get("output") == "ONE":
            model.setdefault(STARTS_AT_ZERO, True)  # such tasks' rewards are often sparse
        model["network"] = [*encoders, joined | {"layers": []}, *model["network"]]

    notes = [
        f"putting convolutions on {group.parts[0][0]}, an image of {list(group.shape)}"
        for group in groups.values()
        if images.is_image(group)
    ]
    reader = "value" if "value" in section else "critics"
    return notes + [f"showing critic only to the {reader}"] * bool(privileged)


def _models(section: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each role and its model, which is first copied, since YAML's aliases share them."""
    for role, model in section.items():
        if isinstance(model, dict):
            section[role] = copy.deepcopy(model)
            yield role, section[role]


def _inputs(section: dict[str, Any]) -> str:
    return "\n".join(each["input"] for _, model in _models(section) for each in model["network"])


def _replace(model: dict[str, Any], pattern: str, replacement: str) -> None:
    for container in model["network"]:
        container["input"] = re.sub(pattern, replacement, container["input"])


def _unused(name: str, taken: list[str]) -> str:
    """Returns a prefix for an encoder's names that clashes with none of the user's names."""
    return _unused(f"own_{name}", taken) if any(own.startswith(name) for own in taken) else name
