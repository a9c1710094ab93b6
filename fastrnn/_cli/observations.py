"""Puts a task's observations in the form that a run's networks read.

A run's `x-fastrnn.observations` names the form:

    flat       one vector, with discrete parts one-hot
    grouped    a Dict of each image, and of one such vector for all the other parts
    original   the task's own spaces, as a Runner would see them

The last two leave text out, and hold any action mask under `action_mask`. Stored runs depend on
the groups' names and order, and on what counts as an image.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from fastrnn._cli.images import is_image
from fastrnn.skrl._models.parts import ActionMask, Pixels

FORMS = ("auto", "flat", "grouped", "original")
MASK_SOURCES = ("auto", "observation", "info", "ignore")
MASK, BARE = "action_mask", "observation"  # the latter names an observation that is no Dict
_POLICY, _CRITIC = "policy", "critic"  # Isaac Lab's groups

Path = tuple[Any, ...]  # the keys and indices that lead to a part


class Leaf(NamedTuple):
    path: Path
    space: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or BARE

    def of(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class Contents(NamedTuple):
    """The innermost parts of an observation space, by what they are."""

    text: list[Leaf]
    mask: Leaf | None
    public: list[Leaf]
    privileged: list[Leaf]


def contents(space: Any, has_mask: bool) -> Contents:
    """Sorts the parts. Without `has_mask`, a key `action_mask` is a part like any other."""
    found = Contents([], None, [], [])
    has_critic = isinstance(space, spaces.Dict) and {_POLICY, _CRITIC} <= space.keys()
    for leaf in _leaves(space, (), [(MASK,), (_POLICY, MASK)] * has_mask):
        if has_mask and leaf.path in ((MASK,), (_POLICY, MASK)) and not found.mask:
            found = found._replace(mask=leaf)
        elif leaf.path and _is_text(leaf.space):
            found.text.append(leaf)
        else:
            privileged = has_critic and leaf.path[0] == _CRITIC
            (found.privileged if privileged else found.public).append(leaf)
    return found


def in_form(env: Any, form: str, mask_source: str) -> Any:
    """Wraps one environment. Where a stored run says "auto", it is flat and has no mask."""
    space = env.observation_space
    if form in ("grouped", "original"):
        return Structured(env, form, mask_source)
    _check_fixed_size(space)
    # `PreviousStep` takes these as they are, and makes a whole batch one-hot at once.
    ready = isinstance(space, (spaces.Box, spaces.MultiDiscrete)) and len(space.shape) == 1
    if not (ready or isinstance(space, spaces.Discrete)):
        env = gymnasium.wrappers.FlattenObservation(env)
        env.observation_space.parts = [("", space)]  # for the layout of an export
    return env


class Structured(gymnasium.Wrapper):
    """Gives grouped or original observations, with the action mask among them."""

    def __init__(self, env: Any, form: str, mask_source: str) -> None:
        super().__init__(env)
        space, self._masked = env.observation_space, mask_source in ("observation", "info")
        found = contents(space, mask_source == "observation")
        self._mask = found.mask
        if mask_source == "observation" and not found.mask:
            raise ValueError(f"expected observations with the key {MASK!r}, found {space}")
        for leaf in found.public + found.privileged:
            _check_fixed_size(leaf.space)
        if not (found.public or self._masked):
            raise ValueError(f"expected observations with numbers for the policy, found {space}")

        if form == "grouped":
            members = _groups(found.public, False) | _groups(found.privileged, True)
            own = _joined(members)
        else:
            own = _original(Leaf((), space), found)
            if needs_a_key(space, self._masked):
                own = _joined({BARE: own})
        self.observation_space, self._read = own
        if self._masked:
            self._choices = choices(env.action_space)
            self.observation_space[MASK] = ActionMask(self._choices)

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return self._observe(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *results, info = self.env.step(action)
        return self._observe(observation, info), *results, info

    def _observe(self, observation: Any, info: Mapping[str, Any]) -> Any:
        observed = self._read(observation)
        if self._masked:
            given = self._mask.of(observation) if self._mask else info.get(MASK)
            observed[MASK] = flat_mask(given, self._choices)
        return observed


def needs_a_key(space: Any, masked: bool) -> bool:
    """Tells whether original observations go under the key "observation" of a new Dict.

    A mask needs a Dict to be in, and a discrete observation outside one would be made one-hot.
    """
    discrete = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
    return discrete or (masked and not isinstance(space, spaces.Dict))


def choices(actions: Any) -> int:
    """Counts the entries of a mask for these actions."""
    if not isinstance(actions, (spaces.Discrete, spaces.MultiDiscrete)):
        raise ValueError(f"expected Discrete or MultiDiscrete actions to mask, found {actions}")
    return int(spaces.flatdim(actions))


def flat_mask(given: Any, choices: int) -> np.ndarray:
    """Joins a mask, or one for each entry of a MultiDiscrete. None allows everything."""
    if given is None:
        return np.ones(choices, np.float32)
    several = isinstance(given, (tuple, list)) and len(given) and np.ndim(given[0])
    mask = np.concatenate(given, axis=None) if several else np.ravel(given)
    if len(mask) != choices or mask.dtype.kind not in "biuf" or not (mask >= 0).all():
        raise ValueError(
            f"expected an {MASK} of {choices} zeros and ones, with a 1 for each choice of action "
            f"that is allowed, found {given!r:.100}: mend it, or set x-fastrnn.{MASK} to ignore"
        )
    return np.asarray(mask != 0, np.float32)


class _Member(NamedTuple):
    space: Any
    read: Callable[[Any], Any]  # from a whole observation of the task


def _joined(members: dict[str, _Member]) -> _Member:
    space = spaces.Dict({key: member.space for key, member in members.items()})
    return _Member(space, lambda seen: {key: member.read(seen) for key, member in members.items()})


def _groups(leaves: list[Leaf], privileged: bool) -> dict[str, _Member]:
    """Makes `image`, `image_2` and so on, and `vector`; each after `critic_` if privileged."""
    groups = {}
    for number, leaf in enumerate((leaf for leaf in leaves if is_image(leaf.space)), 1):
        groups[f"image_{number}" if number > 1 else "image"] = image = _array(leaf)
        image.space.parts, image.space.is_unscaled = [(leaf.name, leaf.space)], True
    if others := [leaf for leaf in leaves if not is_image(leaf.space)]:

        def read(seen: Any) -> np.ndarray:
            flat = [spaces.flatten(leaf.space, leaf.of(seen)) for leaf in others]
            return np.concatenate(flat, dtype=np.float32)

        vector: Any = spaces.Box(-np.inf, np.inf, (sum(spaces.flatdim(x.space) for x in others),))
        vector.parts = [(leaf.name, leaf.space) for leaf in others]
        groups["vector"] = _Member(vector, read)
    for group in groups.values():
        group.space.is_privileged = privileged
    return {f"{_CRITIC}_" * privileged + name: group for name, group in groups.items()}


def _original(leaf: Leaf, found: Contents) -> _Member:
    """Keeps a space as it is, but for its text, and for the classes of its images."""
    if not isinstance(leaf.space, (spaces.Dict, spaces.Tuple)):
        is_array = is_image(leaf.space) or isinstance(leaf.space, spaces.MultiBinary)
        return _array(leaf) if is_array else _Member(leaf.space, leaf.of)
    left_out = [text.path for text in found.text] + [(MASK,)] * bool(found.mask)
    kept = {
        part.path[-1]: _original(part, found)
        for part in _members(leaf)
        if part.path not in left_out
    }
    if isinstance(leaf.space, spaces.Dict):
        return _joined(kept)
    space = spaces.Tuple([member.space for member in kept.values()])
    return _Member(space, lambda seen: tuple(member.read(seen) for member in kept.values()))


def _array(leaf: Leaf) -> _Member:
    """Makes a Box of an image, or of a MultiBinary, which skrl does not know."""
    space, kind = leaf.space, Pixels if is_image(leaf.space) else spaces.Box
    low, high = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
    box = kind(low, high, space.shape, space.dtype)

    def read(seen: Any) -> np.ndarray:
        given = np.asarray(leaf.of(seen))
        cast = given.astype(space.dtype, copy=False)
        if cast is not given and space.dtype.kind != "f" and not np.array_equal(cast, given):
            raise ValueError(
                f"expected {leaf.name} to fit its space, {space}, found {given.dtype} values that "
                "do not: give the space the dtype and the bounds that the values have"
            )
        return cast

    return _Member(box, read)


def _members(leaf: Leaf) -> Iterator[Leaf]:
    pairs = leaf.space.items() if isinstance(leaf.space, spaces.Dict) else enumerate(leaf.space)
    return (Leaf((*leaf.path, key), part) for key, part in pairs)


def _leaves(space: Any, path: Path, whole: list[Path]) -> Iterator[Leaf]:
    """Yields the innermost parts in gymnasium's order, and those at the paths `whole` unopened."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)) and path not in whole:
        for member in _members(Leaf(path, space)):
            yield from _leaves(member.space, member.path, whole)
    else:
        yield Leaf(path, space)


def _is_text(space: Any) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind in "US"


def _check_fixed_size(space: Any) -> None:
    try:
        fixed = space.is_np_flattenable
    except NotImplementedError:  # a space of the task's own
        fixed = False
    if not fixed:
        raise ValueError(f"expected observations of a fixed size, found {space}")
