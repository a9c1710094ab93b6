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
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fastrnn import _files
from fastrnn._layers import Layer
from fastrnn.skrl._agents.common.nonfinite import LARGEST_OBSERVATION
from fastrnn.skrl._compat import api
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.actions import ScaledActions
from fastrnn.skrl._models.recurrent import states_by_layer
from fastrnn.skrl._runner.layout import layout

_OPSET = 17  # of 2022, for the older runtimes that robots have
_TRACED_ROWS, _CHECKED_ROWS = 3, (1, 5)


def export_policy(agent: Any, path: str | os.PathLike[str]) -> None:
    """Writes the agent's policy as ONNX to a `.onnx` path, or as TorchScript to a `.pt` one.

    The file maps `(observations, *states)` to `(actions, *states)` for any number of rows.
    Observations are flat and unscaled, and states are `[layers, rows, H]`, in the order of the
    model's specification. The actions are the mean, clipped if the policy clips its samples, or
    the likeliest. The file's note "layout" says, in JSON, where each part of an observation goes.
    The agent is not changed, and the file is written whole or not at all.
    """
    target = Path(path)
    suffix = target.suffix.lower()
    if suffix not in (".onnx", ".pt"):
        raise ValueError(f"expected a path that ends in .onnx or .pt, found {str(path)!r}")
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
        traced = _trace(step)
        notes = {"layout": json.dumps(layout(step.policy.observation_space))}
        contents = traced.save_to_buffer(notes) if suffix == ".pt" else _as_onnx(step, notes)
    _files.write_whole(target.resolve(), contents)


class _Step(nn.Module):
    """Copies of the policy and its scaler, on the CPU."""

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

    def forward(self, observations: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        # As in the agent: one NaN would stay in the states for good.
        observations = observations.where(observations.abs() < LARGEST_OBSERVATION, 0)
        inputs = {api.OBSERVATIONS: self.scaler(observations), "rnn": list(states)}
        actions, outputs = calls.act(self.policy, inputs, "policy")
        # The trace drops the sampling, on which nothing here depends.
        actions = calls.best_actions(self.policy, actions, outputs)
        if isinstance(self.policy, ScaledActions) and self.policy.action_scale.whole:
            actions = actions.long()
        return actions, *outputs.get("rnn", ())

    def example(self, rows: int) -> tuple[Tensor, ...]:
        """Random inputs in [0, 1), where they also stand for a value of any discrete space."""
        size = compute_space_size(self.policy.observation_space, occupied_size=True)
        return torch.rand(rows, size), *map(torch.rand_like, calls.zero_states(self.policy, rows))


class _CopyToCpu(TorchFunctionMode):
    """Lets `deepcopy` take tensors with a history too, which a model keeps from its last call."""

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
    """Computes parametrized weights once, since a robot need not, and ONNX lacks some of their ops.

    `remove_parametrizations` would change the module's class, which the agent's own one shares.
    """
    for name in list(module.parametrizations):
        module.parametrizations[name] = _Constant(getattr(module, name))


def _trace(step: _Step) -> Any:
    example = step.example(_TRACED_ROWS)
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
    for example in map(step.example, _CHECKED_ROWS):
        try:
            torch.testing.assert_close(traced(*example), step(*example), rtol=1e-4, atol=1e-4)
        except (AssertionError, RuntimeError) as error:
            raise ValueError(
                "expected a policy whose trace holds for any inputs, found that it does not on "
                f"{len(example[0])} row(s): in `compute`, write x.shape[0] or -1 for the number "
                "of rows in place of len(x) or num_envs, and do not branch on values"
            ) from error
    return traced


def _as_onnx(step: _Step, notes: dict[str, str]) -> bytes:
    """Converts the step with the tracing exporter, which all supported versions of torch have."""
    import onnx

    example, file = step.example(_TRACED_ROWS), io.BytesIO()
    states = _state_names(step.policy, len(example) - 1)
    inputs = ["obs", *(name.format("in") for name in states)]
    outputs = ["actions", *(name.format("out") for name in states)]
    axes = {
        name: {int(i > 0): "rows"} for names in (inputs, outputs) for i, name in enumerate(names)
    }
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
        for i, parts in enumerate(counts)
        for part in range(parts)
    ]
