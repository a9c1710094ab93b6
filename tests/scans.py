"""The oracle of the scans: their equations in torch's complex numbers, on one episode at a time.

It shares no code with fastrnn, and knows nothing of a boundary mask.
"""

import copy
import itertools

import torch

import fastrnn
from tests.oracle import device_of, poisoned_memory

SCAN_LAYERS = (fastrnn.MinGRU, fastrnn.LRU)


def loop(a, b, h0, done=None, reset=None):
    """Takes and returns what `scan` does."""
    a, steps, outs, finals = a.expand_as(b), len(b), [], []
    for row, (factors, terms, h) in enumerate(zip(a.unbind(1), b.unbind(1), h0, strict=True)):
        ends, starts = ([0] * steps if m is None else m[:, row].tolist() for m in (done, reset))
        cuts = [0, *(t for t in range(1, steps) if ends[t - 1] or starts[t]), steps]
        own = []
        for begin, end in itertools.pairwise(cuts):
            h = 0 * h if begin or starts[0] else h
            for factor, term in zip(factors[begin:end], terms[begin:end], strict=True):
                own.append(h := factor * h + term)
        outs.append(torch.stack(own))
        finals.append(0 * h if ends[-1] else h)
    return torch.stack(outs, 1), torch.stack(finals)


def mingru(weights, x, h, *masks):
    u, z, p = (x @ part.T for part in weights["weight"].chunk(3))
    z, p = 1 / (1 + (-z).exp()), 1 / (1 + (-p).exp())
    states, h = loop(1 - z, z * torch.where(u < 0, 1 / (1 + (-u).exp()), u + 0.5), h, *masks)
    return p * states + (1 - p) * x, h


def lru(weights, x, h, *masks):
    b, c = weights["weight_b"], weights["weight_c"]
    b, c = b[0::2] + 1j * b[1::2], c[:, 0::2] - 1j * c[:, 1::2]
    decay = torch.exp(-weights["nu"].exp() + 1j * weights["theta"].exp())
    drive = weights["log_gamma"].exp() * ((x + 0j) @ b.T)
    states, h = loop(decay, drive, h[:, 0::2] + 1j * h[:, 1::2], *masks)
    return (states @ c.T).real + weights["skip"] * x, torch.view_as_real(h).flatten(1)


def stack(layer, x, hx, done=None, reset=None):
    """Takes and returns what a `MinGRU` or an `LRU` does."""
    if layer.batch_first:
        x, done, reset = (None if t is None else t.transpose(0, 1) for t in (x, done, reset))
    x = x if layer.input_size == layer.hidden_size else x @ layer.weight_in.T
    finals = []
    for index, h in enumerate(hx):
        suffix, named = f"_l{index}", layer.named_parameters()
        weights = {name.removesuffix(suffix): value for name, value in named}
        if isinstance(layer, fastrnn.MinGRU):
            x, h = mingru(weights, x, h, done, reset)
        else:
            x = x * (1 + torch.erf(x / 2**0.5)) / 2 if index else x
            x, h = lru(weights, x, h, done, reset)
        finals.append(h)
    return x.transpose(0, 1) if layer.batch_first else x, torch.stack(finals)


def widened(tensor):
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def differentiated(function, inputs, masks, parameters=(), used=(0, 1)):
    """Returns the results and all gradients by name, in real numbers. The loss is seeded."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    generator, leaves = torch.Generator().manual_seed(1), [*inputs, *parameters]
    with poisoned_memory():
        results = function(*inputs, *(m if m is None else m.to(inputs[0].device) for m in masks))
        reals = [torch.view_as_real(x) if x.is_complex() else x for x in results]
        # Eighths, which every dtype holds exactly.
        weights = [(torch.randint(1, 9, x.shape, generator=generator) / 8).to(x) for x in reals]
        chosen = ([each[i] for i in used] for each in (reals, weights))
        grads = torch.autograd.grad(next(chosen), leaves, next(chosen), materialize_grads=True)
    named = dict(zip(("out", "final"), reals, strict=True))
    for index, grad in enumerate(grads):
        named[f"grad {index}"] = (
            torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
        )
    return named


def scan_both_ways(backend, inputs, masks, **options):
    """Returns what `differentiated` does, from fastrnn and from the oracle."""

    def ours(*arguments):
        return fastrnn.functional.scan(*arguments, backend=backend)

    found = differentiated(ours, [x.to(device_of(backend)) for x in inputs], masks, **options)
    return found, differentiated(loop, map(widened, inputs), masks, **options)


def layer_both_ways(layer, x, hx, masks, call=None):
    """Likewise for a layer. `call` takes the place of calling it."""
    exact, device = copy.deepcopy(layer).to("cpu", torch.float64), next(layer.parameters()).device
    found = differentiated(
        layer if call is None else call, [x.to(device), hx.to(device)], masks, layer.parameters()
    )
    return found, differentiated(
        lambda *rest: stack(exact, *rest), [widened(x), widened(hx)], masks, exact.parameters()
    )


def draw_scan(steps, rows, width, dtype=torch.float32, fixed=False):
    """Returns `a` within the unit disc, `b` and `h0`."""
    wide = torch.complex64 if dtype.is_complex else torch.float32
    a = torch.randn((width,) if fixed else (steps, rows, width), dtype=wide)
    a = a.sgn() * torch.rand(a.shape) ** 0.1
    b, h0 = torch.randn(steps, rows, width, dtype=wide), torch.randn(rows, width, dtype=wide)
    return [x.to(dtype) for x in (a, b, h0)]


def draw_masks(*shape, rate=0.2):
    return [torch.rand(shape) < rate for _ in range(2)]


def draw_call(layer, steps, rows, rate=0.2):
    """Returns an input, a state and both masks for a layer, on the CPU."""
    leading, dtype = (
        (rows, steps) if layer.batch_first else (steps, rows),
        next(layer.parameters()).dtype,
    )
    x = torch.randn(*leading, layer.input_size).to(dtype)
    hx = torch.randn(layer.num_layers, rows, *layer.state_sizes).to(dtype)
    return x, hx, draw_masks(*leading, rate=rate)
