"""`RecurrentMixin`, which carries the states of a skrl model's recurrent layers."""

import functools
import inspect
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from skrl.utils.spaces.torch import flatten_tensorized_space, sample_space
from torch import Tensor, nn
from torch.distributions import Distribution

from fastrnn._layers import Layer
from fastrnn.skrl._models import calls


class StartStates(list[Tensor]):
    """The states that our agents give in training, with a row for each sequence of `steps` steps.

    skrl's agents give a row for each step, of which a model reads one in `sequence_length`.
    """

    def __init__(self, states: Sequence[Tensor], steps: int) -> None:
        super().__init__(states)
        self.steps = steps


class _Use(NamedTuple):
    """One use of a layer in a step, and where its parts lie in the list of states."""

    name: str
    layer: Layer
    where: slice


class _Layout(NamedTuple):
    uses: list[_Use]
    shapes: list[tuple[int, int]]  # the layers and the width of each state


class RecurrentMixin:
    """Gives a skrl model `recur`, and writes its `get_specification`.

    Put it before `Model` among the bases. `compute` then treats its inputs as independent rows, and
    only `recur` deals with sequences, stored states and the ends of episodes. Give the layers
    `batch_first=True`, which is skrl's order and saves a copy.

    The mixin also runs under skrl's own A2C, DDPG, PPO, RPO, SAC, TD3 and TRPO `_RNN` agents. It
    then warns once that those store the wrong state.

    Args:
        num_envs: the number of environments.
        sequence_length: the steps in a training sequence, which is how far gradients reach.
        layers: the names of the layers that carry state from step to step; by default, every
            fastrnn layer in the model. A layer named twice has two states, taken in call order.

    Example:
        >>> import gymnasium, torch, fastrnn
        >>> from skrl.models.torch import DeterministicMixin, Model
        >>> from fastrnn.skrl import RecurrentMixin
        >>> class Value(RecurrentMixin, DeterministicMixin, Model):
        ...     def __init__(self, **spaces):
        ...         Model.__init__(self, **spaces, device="cpu")
        ...         DeterministicMixin.__init__(self)
        ...         RecurrentMixin.__init__(self, num_envs=4, sequence_length=16)
        ...         self.gru = fastrnn.GRU(3, 32, batch_first=True)
        ...         self.head = torch.nn.Linear(32, 1)
        ...
        ...     def compute(self, inputs, role=""):
        ...         features, outputs = self.recur(self.gru, inputs["observations"], inputs)
        ...         return self.head(features), outputs
        >>> box = gymnasium.spaces.Box(-1, 1, (3,))
        >>> Value(observation_space=box, action_space=box).get_specification()
        {'rnn': {'sequence_length': 16, 'sizes': [(1, 4, 32)]}}
    """

    _recurrent_layout: _Layout | None = None  # kept, since finding it takes longer than a step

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
        """Tells skrl's agents what to allocate: `[layers, num_envs, S]` for each state."""
        sizes = [(layers, self.num_envs, size) for layers, size in self._find_layout().shapes]
        return {"rnn": {"sequence_length": self.sequence_length, "sizes": sizes}}

    def init_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Initializes lazy layers as skrl's method does, starting from a zero state."""
        model: Any = self
        stock = super().init_state_dict  # type: ignore[misc]
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        inputs = arguments.get("inputs") or _sample_inputs(model)
        rows = next(len(value) for value in inputs.values() if isinstance(value, Tensor))
        stock(**arguments | {"inputs": {"rnn": calls.zero_states(model, rows), **inputs}})

    def recur(
        self,
        layer: Layer,
        x: Tensor,
        inputs: dict[str, Any],
        outputs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Runs `layer` over a rollout step or over training sequences, whichever `inputs` holds.

        A call with no "terminated" in `inputs` is a rollout step.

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
        if (given := inputs.get("rnn")) is None:
            raise ValueError(
                f"expected the recurrent state in inputs['rnn'], found only {list(inputs)}: "
                "a recurrent model needs a recurrent agent, such as fastrnn.skrl.PPO_RNN"
            )
        samples, starts = x.shape[0], isinstance(given, StartStates)  # `len` is constant in a trace
        states = list(outputs["rnn"] if outputs and "rnn" in outputs else given)
        where = self._next_use(layer, given, states, samples // given.steps if starts else samples)

        steps, substeps = 1, x.shape[1] if x.dim() == 3 else 1
        hx, done = given[where], None
        if inputs.get("terminated") is not None:
            steps = given.steps if starts else self.sequence_length
            done = _episode_ends(inputs, samples, steps, substeps)
            if not starts:
                if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                    _warn_of_stock_agents()
                hx = [state[:, ::steps] for state in hx]

        sequences = x.reshape(samples // steps, steps * substeps, x.shape[-1])
        if not layer.batch_first:
            sequences, done = sequences.transpose(0, 1), None if done is None else done.T
        y, final = layer(sequences, tuple(hx) if len(hx) > 1 else hx[0], done=done)
        if not layer.batch_first:
            y = y.transpose(0, 1)
        states[where] = final if len(hx) > 1 else [final]
        return y.reshape(*x.shape[:-1], *y.shape[2:]), {**(outputs or {}), "rnn": states}

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the layout and the last call's results out of pickles and copies."""
        state = nn.Module.__getstate__(self)  # type: ignore[arg-type]
        state.pop("_recurrent_layout", None)
        return {name: None if _is_from_a_call(x) else x for name, x in state.items()}

    def _find_layout(self) -> _Layout:
        """Finds the layers that carry state, and where each one's lies in the list of states."""
        if not hasattr(self, "_recurrent_names"):
            raise RuntimeError(
                f"{type(self).__name__} must call RecurrentMixin.__init__(self, num_envs=..., "
                "sequence_length=...)"
            )
        model: Any = self
        ours: dict[str, Layer] = {}
        for name, module in model.named_modules(remove_duplicate=self._recurrent_names is None):
            # Skip a layer inside a user's cell, since that cell runs it.
            if isinstance(module, Layer) and not name.startswith(tuple(f"{n}." for n in ours)):
                ours[name] = module
        uses, shapes = layout = _Layout([], [])
        for name in ours if self._recurrent_names is None else self._recurrent_names:
            if (layer := ours.get(name)) is None:
                raise ValueError(
                    f"expected layers to name fastrnn layers of {list(ours)}, found {name!r}"
                )
            if layer.bidirectional:
                raise ValueError(
                    f"layer {name!r} is bidirectional, so it cannot carry state from step to step: "
                    "leave it out with RecurrentMixin.__init__(..., layers=[...])"
                )
            start = len(shapes)
            shapes += [(layer.state_layers, size) for size in layer.state_sizes]
            uses.append(_Use(name, layer, slice(start, len(shapes))))
        if layout != self._recurrent_layout:
            self._recurrent_layout = layout
        return layout

    def _next_use(
        self, layer: Layer, given: list[Tensor], states: list[Tensor], rows: int
    ) -> slice:
        """Checks the given states, and returns where those for the layer's next call lie."""
        found = [tuple(state.shape) for state in given]
        for afresh in (False, True):  # the model's layers may have changed
            layout = self._find_layout() if afresh else self._recurrent_layout
            uses, shapes = layout or self._find_layout()
            expected = [(layers, rows, size) for layers, size in shapes]
            for use in uses if found == expected else ():
                # A state that no call has advanced yet is still the very tensor that came in.
                if use.layer is layer and states[use.where.start] is given[use.where.start]:
                    return use.where
        if uses and found != expected:
            cause = (
                "states and features must both have a row for each step; substeps go on the "
                "second axis of the features, [rows, W, F]"
                if [shape[::2] for shape in found] == shapes
                else "they may be another model's, since skrl's own off-policy agents give every "
                "network the policy's state"
            )
            raise ValueError(f"expected states of shapes {expected}, found {found}: {cause}")
        if names := [use.name for use in uses if use.layer is layer]:
            raise ValueError(
                f"expected {len(names)} call(s) of layer {names[0]!r} in a step, found one more: "
                "name it once for each call in RecurrentMixin's `layers`"
            )
        inner = [*layer.children()] if isinstance(layer, nn.Module) else []
        wraps_one = any(use.layer in inner for use in uses)
        raise ValueError(
            f"expected one of the fastrnn layers that carry state, {[use.name for use in uses]}, "
            f"found {type(layer).__module__}.{layer}"
            + ": pass the layer itself, and to compile it call layer.compile()"
            * wraps_one
        )


def states_by_layer(model: Any) -> list[int]:
    """Counts the states of each recurrent layer of any model, in the order of its specification."""
    if isinstance(model, RecurrentMixin):
        return [len(use.layer.state_sizes) for use in model._find_layout().uses]
    layers = [module for module in model.modules() if isinstance(module, (Layer, nn.RNNBase))]
    return [len(m.state_sizes) if isinstance(m, Layer) else 1 + (m.mode == "LSTM") for m in layers]


def check_states_advanced(model: object, before: list[Tensor], after: list[Tensor]) -> None:
    """Refuses a state that a mixin model has not advanced, since the model would have no memory."""
    if isinstance(model, RecurrentMixin) and any(map(operator.is_, after, before)):
        uses = model._find_layout().uses
        name = next(use.name for use in uses if after[use.where.start] is before[use.where.start])
        raise ValueError(
            f"expected a new state for layer {name!r}, found none: run it through `recur`, and "
            "pass the outputs of each `recur` to the next; or leave it out of the mixin's `layers`"
        )


def _is_from_a_call(value: Any) -> bool:
    """Recognises a mixin's last distribution or features, whose history torch will not copy."""
    if isinstance(value, (list, tuple)):
        return any(map(_is_from_a_call, value))
    return isinstance(value, Distribution) or (isinstance(value, Tensor) and not value.is_leaf)


def _episode_ends(inputs: dict[str, Any], samples: int, steps: int, substeps: int) -> Tensor:
    """Returns `done` as `[sequences, steps * substeps]`, from flags in sequence order."""
    if samples % steps:
        raise ValueError(
            f"expected whole sequences of {steps} steps, found {samples} rows: with skrl's own "
            "agents, sequence_length must divide rollouts and the size of a minibatch"
        )
    flags = {
        name: inputs[name] for name in ("terminated", "truncated") if inputs.get(name) is not None
    }
    for name, flag in flags.items():
        if flag.shape not in ((samples,), (samples, 1)):
            raise ValueError(f"expected {name} of shape {[samples, 1]}, found {list(flag.shape)}")
    done, *others = (flag.reshape(samples, 1) for flag in flags.values())
    if others and not isinstance(inputs["rnn"], StartStates):  # ours put both in `terminated`
        done = done.logical_or(others[0])
    if substeps > 1:
        done = nn.functional.pad(done, (substeps - 1, 0))  # an episode ends with a whole step
    return done.reshape(samples // steps, steps * substeps)  # type: ignore[no-any-return]


def _sample_inputs(model: Any) -> dict[str, Any]:
    """Samples each input in float32, as the memory holds it, whatever its space says."""
    samples = {
        name: flatten_tensorized_space(sample_space(space, backend="native", device=model.device))
        for name, space in calls.input_spaces(model).items()
    }
    return {name: x if x is None else x.float() for name, x in samples.items()}


@functools.cache
def _warn_of_stock_agents() -> None:
    warnings.warn(
        "skrl's own agents store the recurrent state after each step in place of the one before "
        "it. If one of them is training this model, it trains on the wrong state and may not "
        "learn. The agents of fastrnn.skrl store the right one",
        stacklevel=3,
    )
