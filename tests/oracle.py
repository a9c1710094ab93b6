"""The oracle: torch's own layers in float64, called once for each episode of each row.

It shares no code with fastrnn, and knows nothing of a boundary mask.
"""

import contextlib
import dataclasses
import itertools
from unittest import mock

import torch
from torch import nn

import fastrnn

TOLERANCE = 1e-4  # relative, in true float32
CELLS = ("lstm", "gru")
ELMAN_CELLS = ("rnn_tanh", "rnn_relu")
ALL_CELLS = (*CELLS, *ELMAN_CELLS)
GPU = torch.cuda.is_available()


def parts(state):
    return tuple(state) if isinstance(state, (tuple, list)) else (state,)


def as_hx(state):
    return None if not state else state[0] if len(state) == 1 else tuple(state)


def build(package, cell, *sizes, **options):
    """A layer from `fastrnn` or from `torch.nn`."""
    kind, _, nonlinearity = cell.partition("_")
    options |= {"nonlinearity": nonlinearity} if nonlinearity else {}
    return getattr(package, kind.upper())(*sizes, **options)


def pair(cell, **options):
    """Our layer and torch's, from one seed."""
    layers = []
    for package in (fastrnn, nn):
        torch.manual_seed(0)
        layers.append(build(package, cell, 4, 6, **options))
    return layers


def state(cell, *shape, **options):
    return as_hx([torch.randn(shape, **options) for _ in range(1 + (cell == "lstm"))])


def by_episode(layer, x, hx=None, done=None, reset=None):
    """Takes and returns what fastrnn's modules do, for a batched `x`."""
    step_axis = int(layer.batch_first)
    steps, rows = x.shape[step_axis], x.shape[1 - step_axis]

    def flags(mask):
        if mask is None:
            return [[False] * steps] * rows
        return (mask.reshape(x.shape[:2]) != 0).movedim(step_axis, 1).tolist()

    reverse = torch.arange(layer.num_layers * (1 + layer.bidirectional))[:, None, None] % 2 == 1
    reverse &= layer.bidirectional
    outs, finals = [], []
    for row, (ends, starts) in enumerate(zip(flags(done), flags(reset), strict=True)):
        cuts = [0, *(t for t in range(1, steps) if ends[t - 1] or starts[t]), steps]
        pieces, states = [], []
        for begin, end in itertools.pairwise(cuts):
            # hx reaches the first episode going forwards and the last going backwards.
            enters = torch.where(
                reverse, end == steps and not ends[-1], begin == 0 and not starts[0]
            )
            state = hx is not None and [torch.where(enters, p[:, row, None], 0) for p in parts(hx)]
            episode = x.narrow(1 - step_axis, row, 1).narrow(step_axis, begin, end - begin)
            out, state = layer(episode, as_hx(state))
            pieces.append(out)
            states.append(parts(state))
        outs.append(torch.cat(pieces, step_axis))
        leaves = torch.where(reverse, not starts[0], not ends[-1])
        pairs = zip(states[0], states[-1], strict=True)
        finals.append([torch.where(leaves, torch.where(reverse, a, b), 0) for a, b in pairs])
    return torch.cat(outs, 1 - step_axis), as_hx(
        [torch.cat(p, 1) for p in zip(*finals, strict=True)]
    )


def to_tf32(x):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**11).round(), exponent - 11)


def relative_error(found, expected):
    assert found.shape == expected.shape
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_close(found, expected, tolerance=TOLERANCE):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, wrong


@contextlib.contextmanager
def poisoned_memory():
    """Makes `torch.empty` give NaN, so that a result left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def tf32(on=True):
    """Without a GPU there are no tensor cores, but operands are rounded and the plan is theirs."""
    if GPU:
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=on)
    return mock.patch("fastrnn._kernels.gpu.allows_tf32", return_value=on)


def device_of(backend):
    return "cuda" if GPU and backend.partition("/")[0] not in ("cpu", "segments") else "cpu"


@dataclasses.dataclass
class Problem:
    """A layer and its inputs, all drawn from `seed`."""

    cell: str
    steps: int = 5
    rows: int = 3
    inputs: int = 4
    hidden: int = 6
    options: dict = dataclasses.field(default_factory=dict)  # torch's keywords
    done: str | float | None = 0.3  # "first", "last", or a rate
    reset: str | float | None = None
    with_state: bool = True
    strided: bool = False
    used: tuple = ("out", "h", "c")  # what the loss reads
    frozen: tuple = ()  # beginnings of the names that need no gradient
    seed: int = 0

    def solve(self, backend, dtype=torch.float32, call=None):
        """Every result and gradient by name. The oracle's if `backend` is None.

        The oracle starts from the same values, as rounded to `dtype`.
        """
        torch.manual_seed(self.seed)
        sizes = self.inputs, self.hidden
        if backend is None:
            layer = build(nn, self.cell, *sizes, **self.options)
            device, compute, call = "cpu", torch.float64, call or by_episode
        else:
            layer = build(fastrnn, self.cell, *sizes, **self.options, backend=backend)
            device, compute, call = device_of(backend), dtype, call or nn.Module.__call__
        layer.to(dtype).to(device, compute)

        def draw(*shape):
            return self._place(torch.randn(shape).to(dtype).to(device, compute))

        x = draw(*self._leading(), self.inputs)
        layers = layer.num_layers * (1 + layer.bidirectional)
        widths = {"h0": layer.proj_size or self.hidden, "c0": self.hidden}
        names = list(widths)[: 1 + (self.cell == "lstm")] if self.with_state else []
        state = {name: draw(layers, self.rows, widths[name]) for name in names}
        leaves = {"x": x, **state, **dict(layer.named_parameters())}
        for name, leaf in leaves.items():
            leaf.requires_grad_(not name.startswith(self.frozen))
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        masks = [self._mask(kind, device) for kind in (self.done, self.reset)]

        with poisoned_memory():
            out, final = call(layer, x, as_hx(list(state.values())), *masks)
            results = dict(zip(("out", "h", "c"), (out, *parts(final)), strict=False))
            assert all(result.dtype == compute for result in results.values())
            used = [result for name, result in results.items() if name in self.used]
            if leaves and used:
                incoming = [draw(*result.shape) for result in used]
                grads = torch.autograd.grad(
                    used, list(leaves.values()), incoming, materialize_grads=True
                )
                results |= {f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results

    def check(self, backend):
        assert_close(self.solve(backend), self.solve(None))

    def _leading(self):
        return (
            (self.rows, self.steps) if self.options.get("batch_first") else (self.steps, self.rows)
        )

    def _mask(self, kind, device):
        if kind is None:
            return None
        if isinstance(kind, str):
            mask = torch.zeros(self._leading(), dtype=torch.bool)
            step_axis = int(self.options.get("batch_first", False))
            mask.select(step_axis, 0 if kind == "first" else -1).fill_(True)
        else:
            mask = torch.rand(self._leading()) < kind
        return self._place(mask.to(device))

    def _place(self, tensor):
        """The same values: if `strided`, off alignment and, by the seed, transposed with gaps."""
        if not self.strided:
            return tensor
        if self.seed % 2:
            return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        room = tensor.new_zeros(*tensor.transpose(0, 1).shape, 2)
        return room[..., 1].transpose(0, 1).copy_(tensor)
