"""`RecurrentMixin`: a skrl model's recurrent layers, without the bookkeeping."""

import inspect
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from skrl.utils.spaces.torch import flatten_tensorized_space, sample_space
from torch import Tensor, nn
from torch.distributions import Distribution

from fastrnn.modules import LSTM, RecurrentLayer
from fastrnn.skrl._compat import api
from fastrnn.skrl._models import calls

_warned_agents: weakref.WeakSet[object] = weakref.WeakSet()


class StartStates(list[Tensor]):
    """`inputs["rnn"]` as our agents give it in training: a row for each sequence of `steps` steps.

    skrl's give a row for each step, of which a model reads one in `sequence_length`.
    """

    def __init__(self, states: Sequence[Tensor], steps: int) -> None:
        super().__init__(states)
        self.steps = steps


class _Use(NamedTuple):
    """One use of a layer in a step, and where its h and c lie in the list of states."""

    name: str
    layer: RecurrentLayer
    where: slice


class RecurrentMixin:
    """Gives a skrl model `recur`, and writes its `get_specification`.

    Args:
        num_envs: the number of environments.
        sequence_length: the steps in a training sequence, which is how far gradients reach.
        layers: the names of the layers that carry state from step to step; by default, every
            fastrnn layer in the model. A layer named twice has two states, taken in call order.
    """

    def __init__(
        self, num_envs: int, sequence_length: int, layers: Sequence[str] | None = None
    ) -> None:
        for name, value in (("num_envs", num_envs), ("sequence_length", sequence_length)):
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"expected {name} to be a positive integer, found {value!r}")
        if layers is not None and (
            isinstance(layers, str) or not all(isinstance(name, str) for name in layers)
        ):
            raise TypeError(f"expected layers to be a list of names like ['gru'], found {layers!r}")
        order = type(self).__mro__
        if any(
            issubclass(base, nn.Module) and not issubclass(base, RecurrentMixin)
            for base in order[: order.index(RecurrentMixin)]
        ):
            raise TypeError(
                f"expected RecurrentMixin before Model among the bases of {type(self).__name__}, "
                "found it after, where Model hides its methods"
            )
        self.num_envs = int(num_envs)
        self.sequence_length = int(sequence_length)
        self._recurrent_names = None if layers is None else tuple(layers)

    def get_specification(self) -> dict[str, Any]:
        """What skrl's agents allocate: `[layers, num_envs, H]` for each h and c, in order."""
        sizes = self._state_shapes(self.num_envs)
        return {"rnn": {"sequence_length": self.sequence_length, "sizes": sizes}}

    def init_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Materialises lazy layers as skrl's does, with its arguments, from a zero state."""
        model: Any = self
        stock = super().init_state_dict  # type: ignore[misc]
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        inputs = arguments.get("inputs") or _sample_inputs(model)
        rows = next(len(value) for value in inputs.values() if isinstance(value, Tensor))
        stock(**arguments | {"inputs": {"rnn": calls.zero_states(model, rows), **inputs}})

    def recur(
        self,
        layer: RecurrentLayer,
        x: Tensor,
        inputs: dict[str, Any],
        outputs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Runs `layer` over a rollout step or over training sequences, whichever `inputs` holds.

        Args:
            layer: one of the model's recurrent layers, with either `batch_first`.
            x: `[rows, F]`, or `[rows, W, F]` for a window of W substeps in each step.
            inputs: what `compute` was given.
            outputs: what an earlier `recur` of this `compute` returned.

        Returns:
            Features `[rows, H]` or `[rows, W, H]`, and the outputs for `compute` to return.
        """
        if x.dim() not in (2, 3):
            raise ValueError(f"expected features [rows, F] or [rows, W, F], found {list(x.shape)}")
        uses, rows = self._uses(), x.shape[0]  # `len` would be a constant in a trace
        starts = inputs["rnn"] if isinstance(inputs.get("rnn"), StartStates) else None
        given = self._given_states(inputs, uses, rows // starts.steps if starts else rows)
        # A state that no call has advanced yet is still the very tensor that came in.
        states = list(outputs["rnn"] if outputs and "rnn" in outputs else given)
        where = _next_use(layer, uses, given, states).where

        steps, substeps = 1, x.shape[1] if x.dim() == 3 else 1
        hx, done = given[where], None
        if inputs.get("terminated") is not None:
            steps = starts.steps if starts else self.sequence_length
            done = _episode_ends(inputs, rows, steps, substeps)
            if not starts:
                if not (torch.compiler.is_compiling() or hasattr(self, "_caller_known")):
                    self._caller_known = True
                    _warn_of_stock_agent()
                hx = [state[:, ::steps] for state in hx]

        sequences = x.reshape(rows // steps, steps * substeps, x.shape[-1])
        if not layer.batch_first:
            sequences, done = sequences.transpose(0, 1), None if done is None else done.T
        y, final = layer(sequences, tuple(hx) if isinstance(layer, LSTM) else hx[0], done=done)
        if not layer.batch_first:
            y = y.transpose(0, 1)
        states[where] = final if isinstance(layer, LSTM) else [final]
        return y.reshape(*x.shape[:-1], y.shape[-1]), {**(outputs or {}), "rnn": states}

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `deepcopy`, which leave out what the last call has left."""
        state = nn.Module.__getstate__(self)  # type: ignore[arg-type]
        return {name: None if _is_from_a_call(x) else x for name, x in state.items()}

    def _uses(self) -> list[_Use]:
        if not hasattr(self, "_recurrent_names"):
            raise RuntimeError(
                f"{type(self).__name__} must call RecurrentMixin.__init__(self, num_envs=..., "
                "sequence_length=...)"
            )
        model: Any = self
        modules = dict(model.named_modules(remove_duplicate=self._recurrent_names is None))
        ours = [name for name, module in modules.items() if isinstance(module, RecurrentLayer)]
        uses, start = [], 0
        for name in ours if self._recurrent_names is None else self._recurrent_names:
            if name not in ours:
                raise ValueError(
                    f"expected layers to name fastrnn layers of {ours}, found {name!r}"
                )
            layer = modules[name]
            if layer.bidirectional:
                raise ValueError(
                    f"layer {name!r} is bidirectional, so it cannot carry state from step to step: "
                    "leave it out with RecurrentMixin.__init__(..., layers=[...])"
                )
            stop = start + len(layer._state_sizes())
            uses.append(_Use(name, layer, slice(start, stop)))
            start = stop
        return uses

    def _state_shapes(
        self, rows: int, uses: list[_Use] | None = None
    ) -> list[tuple[int, int, int]]:
        layers = [use.layer for use in uses or self._uses()]
        return [(layer.num_layers, rows, size) for layer in layers for size in layer._state_sizes()]

    def _given_states(self, inputs: dict[str, Any], uses: list[_Use], rows: int) -> list[Tensor]:
        if inputs.get("rnn") is None:
            raise ValueError(
                f"expected the recurrent state in inputs['rnn'], found only {list(inputs)}: "
                "a recurrent model needs a recurrent agent, such as fastrnn.skrl.PPO_RNN"
            )
        given = list(inputs["rnn"])
        expected, found = self._state_shapes(rows, uses), [tuple(state.shape) for state in given]
        if uses and found != expected:
            if [shape[::2] for shape in found] == [shape[::2] for shape in expected]:
                cause = (
                    "states and features must both have a row for each step; substeps go on the "
                    "second axis of the features, [rows, W, F]"
                )
            else:
                cause = (
                    "they may be another model's, since skrl's own off-policy agents give every "
                    "network the policy's state"
                )
            raise ValueError(f"expected states of shapes {expected}, found {found}: {cause}")
        return given


def check_states_advanced(model: object, before: list[Tensor], after: list[Tensor]) -> None:
    """A state that a mixin model never advances would silently be no memory at all."""
    if isinstance(model, RecurrentMixin) and any(
        a is b for a, b in zip(after, before, strict=True)
    ):
        name = next(u.name for u in model._uses() if after[u.where.start] is before[u.where.start])
        raise ValueError(
            f"expected a new state for layer {name!r}, found none: run it through `recur`, and "
            "pass the outputs of each `recur` to the next; or leave it out of the mixin's `layers`"
        )


def _is_from_a_call(value: Any) -> bool:
    """Mixins keep their last distribution and features, whose history torch will not copy."""
    if isinstance(value, (list, tuple)):
        return any(map(_is_from_a_call, value))
    return isinstance(value, Distribution) or (isinstance(value, Tensor) and not value.is_leaf)


def _next_use(
    layer: nn.Module, uses: list[_Use], given: list[Tensor], states: list[Tensor]
) -> _Use:
    own = [use for use in uses if use.layer is layer]
    if not own:
        raise ValueError(
            f"expected one of the fastrnn layers that carry state, {[use.name for use in uses]}, "
            f"found {type(layer).__module__}.{layer}"
        )
    for use in own:
        if states[use.where.start] is given[use.where.start]:
            return use
    raise ValueError(
        f"expected {len(own)} call(s) of layer {own[0].name!r} in a step, found one more: name it "
        "once for each call in RecurrentMixin's `layers`"
    )


def _episode_ends(inputs: dict[str, Any], rows: int, steps: int, substeps: int) -> Tensor:
    """`[sequences, steps * substeps]`, from flags that lie sequence after sequence."""
    if rows % steps:
        raise ValueError(
            f"expected whole sequences of {steps} steps, found {rows} rows: with skrl's own "
            "agents, sequence_length must divide rollouts and the size of a minibatch"
        )
    flags = {
        name: inputs[name] for name in ("terminated", "truncated") if inputs.get(name) is not None
    }
    for name, flag in flags.items():
        if flag.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"expected {name} of shape {[rows, 1]}, found {list(flag.shape)}")
    done, *others = (flag.reshape(rows, 1) for flag in flags.values())
    if others and not isinstance(inputs["rnn"], StartStates):  # ours put both in `terminated`
        done = done.logical_or(others[0])
    if substeps > 1:
        done = nn.functional.pad(done, (substeps - 1, 0))  # an episode ends with a whole step
    return done.reshape(rows // steps, steps * substeps)  # type: ignore[no-any-return]


def _sample_inputs(model: Any) -> dict[str, Any]:
    """In float32 whatever their spaces say, as the memory holds them."""
    samples = {
        name: flatten_tensorized_space(sample_space(space, backend="native", device=model.device))
        for name, space in calls.input_spaces(model).items()
    }
    return {name: x if x is None else x.float() for name, x in samples.items()}


def _warn_of_stock_agent() -> None:
    """Once for each of skrl's own agents.

    Their inputs look like those of a user's own call, so only the stack tells. A model looks at it
    once, and never under our agents.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == api.UPDATE and module.startswith("skrl.agents."):
            break
        frame = frame.f_back
    if frame is not None and (agent := frame.f_locals["self"]) not in _warned_agents:
        _warned_agents.add(agent)
        warnings.warn(
            f"skrl's own {type(agent).__name__} stores the recurrent state after each step in "
            "place of the one before it, so it trains on the wrong state and may not learn. "
            "The agents of fastrnn.skrl store the right one",
            stacklevel=3,
        )
