"""`export_policy`: one step of a policy, in a file that runs without fastrnn or skrl."""

import copy
import importlib.util
import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fastrnn import _files
from fastrnn._layers import Layer
from fastrnn.skrl._agents.common.nonfinite import LARGEST_OBSERVATION
from fastrnn.skrl._compat import api
from fastrnn.skrl._models import calls, parts
from fastrnn.skrl._models.actions import ScaledActions
from fastrnn.skrl._models.recurrent import states_by_layer
from fastrnn.skrl._runner.layout import is_in_layout, layout

_OPSET = 17  # of 2022, for the older runtimes that robots have
_TRACED_ROWS, _CHECKED_ROWS = 3, (1, 5)


def export_policy(agent: Any, path: str | os.PathLike[str], rows: int | None = None) -> None:
    """Writes one step of the agent's policy, with its observation scaler, as ONNX or TorchScript.

    The file maps `(observations, *states)` to `(actions, *states)`. Observations are `[rows, F]`,
    flat and unscaled, and the file's note "layout" says in JSON which columns each part fills.
    States are `[layers, rows, H]`, in the order of the model's specification. The actions are the
    mean, clipped if the policy clips its samples, or the likeliest. A policy that `fastrnn train`
    gave an action mask takes it as a second input, `action_mask`, of `[rows, choices]` in float32.

    The file is a trace of the policy, in which parametrized weights are computed once. The agent
    is not changed, and an export that fails leaves an earlier file whole.

    Args:
        agent: one of fastrnn's agents or of skrl's, with a mixin model or any other.
        path: ends in `.onnx`, which needs the onnx package, or in `.pt` for TorchScript.
        rows: fixes the number of rows, so that all sizes in an ONNX file are numbers. By default
            the file takes any number.

    Raises:
        ValueError: if the policy reads the privileged state, or its trace is wrong on other
            inputs, as when `compute` fixes the rows with `len(x)`.

    Example:
        >>> import gymnasium, torch
        >>> from fastrnn.skrl import Runner, export_policy, wrap_env
        >>> network = [{"name": "net", "input": "OBSERVATIONS", "layers": [{"gru": 8}]}]
        >>> policy = {"class": "CategoricalMixin", "network": network, "output": "ACTIONS"}
        >>> cfg = {"models": {"policy": policy}, "agent": {"class": "PPO"}, "trainer": {}}
        >>> env = wrap_env(gymnasium.make("CartPole-v1"), verbose=False)
        >>> export_policy(Runner(env, cfg).agent, "policy.pt")
        >>> actions, state = torch.jit.load("policy.pt")(torch.zeros(5, 4), torch.zeros(1, 5, 8))
        >>> actions.shape
        torch.Size([5, 1])
    """
    target = Path(path)
    suffix = target.suffix.lower()
    if suffix not in (".onnx", ".pt"):
        raise ValueError(f"expected a path that ends in .onnx or .pt, found {str(path)!r}")
    if rows is not None and (isinstance(rows, bool) or not hasattr(rows, "__index__") or rows < 1):
        raise ValueError(f"expected rows to be a positive integer or None, found {rows!r}")
    if suffix == ".onnx" and importlib.util.find_spec("onnx") is None:
        raise ImportError("exporting ONNX needs onnx: install fastrnn with its [onnx] extra")
    if getattr(agent, "policy", None) is None:
        raise TypeError(
            f"expected an agent with a policy, such as runner.agent, found {type(agent).__name__}"
        )

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.jit.optimized_execution(False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        # `_trace` finds out what the tracer can only warn of.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", ".*(torch.jit|legacy TorchScript|will be removed)")
        warnings.filterwarnings("ignore", ".*batch_size other than 1")  # our states are inputs
        step = _Step(agent)
        traced = _trace(step, rows)
        notes = {"layout": json.dumps(layout(step.policy.observation_space))}
        contents = traced.save_to_buffer(notes) if suffix == ".pt" else _as_onnx(step, notes, rows)
    _files.write_whole(target.resolve(), contents)


class _Step(nn.Module):
    """Runs one step of the policy and its scaler, on copies that are on the CPU."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        scaler = agent.checkpoint_modules.get(api.OBSERVED[api.OBSERVATIONS][1]) or nn.Identity()
        with _CopyToCpu():
            self.policy, self.scaler = copy.deepcopy((agent.policy, scaler))
        self.cpu().eval().requires_grad_(False)
        for module in list(self.modules()):
            if isinstance(module, Layer):
                module.backend = "reference"
            if "device" in vars(module):
                module.device = torch.device("cpu")  # type: ignore[assignment]
            if parametrize.is_parametrized(module):
                _fix_computed_weights(module)
        found = parts.columns(self.policy.observation_space)
        self._parts = [(part, where.stop - where.start) for part, where in found]
        self._given = [width for part, width in self._parts if is_in_layout(part)]
        self.mask_widths = [n for part, n in self._parts if isinstance(part, parts.ActionMask)]

    def forward(self, observations: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        masks, states = rest[: len(self.mask_widths)], rest[len(self.mask_widths) :]
        if len(self._given) < len(self._parts):
            observations = self._as_in_training(observations, masks)
        # As in the agent: one NaN would stay in the states for good.
        observations = observations.where(observations.abs() < LARGEST_OBSERVATION, 0)
        inputs = {api.OBSERVATIONS: self.scaler(observations), "rnn": list(states)}
        actions, outputs = calls.act(self.policy, inputs, "policy")
        # The trace drops the sampling, on which nothing here depends.
        actions = calls.best_actions(self.policy, actions, outputs)
        if isinstance(self.policy, ScaledActions) and self.policy.action_scale.whole:
            actions = actions.long()
        return actions, *outputs.get("rnn", ())

    def _as_in_training(self, observations: Tensor, masks: tuple[Tensor, ...]) -> Tensor:
        """Puts the mask among the observation's columns, and zeros where only a critic reads."""
        given, pieces = iter(observations.split(self._given, 1) if self._given else ()), []
        for part, width in self._parts:
            if is_in_layout(part):
                pieces.append(next(given))
            elif isinstance(part, parts.ActionMask):
                pieces.append(masks[0].float())
            else:
                pieces.append(observations.new_zeros(observations.shape[0], width))
        return torch.cat(pieces, 1)

    def example(self, rows: int) -> tuple[Tensor, ...]:
        """Draws inputs in [0, 1), which round down to a value of any discrete space."""
        masks = [torch.rand(rows, width).round() for width in self.mask_widths]
        states = map(torch.rand_like, calls.zero_states(self.policy, rows))
        return torch.rand(rows, sum(self._given)), *masks, *states


class _CopyToCpu(TorchFunctionMode):
    """Makes `deepcopy` copy tensors to the CPU, including those of a model's last call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **kwargs or {})


class _Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(value.clone(), requires_grad=False)

    def forward(self) -> Tensor:
        return self.value


def _fix_computed_weights(module: Any) -> None:
    """Replaces parametrized weights by their values, since ONNX lacks some of their ops.

    `remove_parametrizations` would change the module's class, which the agent's module shares.
    """
    for name in list(module.parametrizations):
        module.parametrizations[name] = _Constant(getattr(module, name))


def _trace(step: _Step, rows: int | None) -> Any:
    example = step.example(rows or _TRACED_ROWS)
    try:
        step(*example)
    except (AttributeError, TypeError) as error:
        if getattr(step.policy, "state_space", None) is None:
            raise
        raise ValueError(
            "expected a policy that reads only observations, found one that fails without the "
            "privileged state, which a robot does not have: give that to the value or the critics"
        ) from error
    traced = torch.jit.trace(step, example, check_trace=False)
    for example in map(step.example, [rows] if rows else _CHECKED_ROWS):
        try:
            torch.testing.assert_close(traced(*example), step(*example), rtol=1e-4, atol=1e-4)
        except (AssertionError, RuntimeError) as error:
            raise ValueError(
                "expected a policy whose trace holds for any inputs, found that it does not on "
                f"{len(example[0])} row(s): in `compute`, write x.shape[0] or -1 for the number "
                "of rows in place of len(x) or num_envs, and do not branch on values"
            ) from error
    return traced


def _as_onnx(step: _Step, notes: dict[str, str], rows: int | None) -> bytes:
    """Converts the step with the tracing exporter, which all supported versions of torch have."""
    import onnx

    example, file = step.example(rows or _TRACED_ROWS), io.BytesIO()
    first = ["obs", "action_mask"] if step.mask_widths else ["obs"]
    states = _state_names(step.policy, len(example) - len(first))
    inputs = [*first, *(name.format("in") for name in states)]
    outputs = ["actions", *(name.format("out") for name in states)]
    row_axes = dict.fromkeys(inputs + outputs, 1) | dict.fromkeys([*first, "actions"], 0)
    axes = {name: {} if rows else {axis: "rows"} for name, axis in row_axes.items()}
    torch.onnx.export(
        step,
        example,
        file,  # type: ignore[arg-type]
        input_names=inputs,
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,
    )
    model = onnx.load_from_string(file.getvalue())
    # The exporter leaves widths symbolic, and a runtime sizes its buffers by them.
    for output, tensor in zip(model.graph.output, step(*example), strict=True):
        shape = [axes[output.name].get(axis, size) for axis, size in enumerate(tensor.shape)]
        dtype = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, shape))
    onnx.helper.set_model_props(model, notes)
    return bytes(model.SerializeToString())


def _state_names(policy: Any, count: int) -> list[str]:
    """Names the states as Isaac Lab does, with a slot for "in" or "out": h, c, then s2, s3..."""
    counts = states_by_layer(policy)
    if sum(counts) != count:  # a hand-written model with a layout of its own
        counts = [1] * count
    return [
        ("hc"[part] if part < 2 else f"s{part}") + "_{}" + (f"_{i}" if i else "")
        for i, states in enumerate(counts)
        for part in range(states)
    ]
