"""The shapes that recurrent policies are trained on, and a notation for any other."""

from typing import Any, NamedTuple

from fastrnn import LRU, MinGRU
from fastrnn._cells import CELLS, Cell, cell_named

DONE_RATE = 0.005  # the chance that a step ends its episode
SIZES = {"B": "rows", "T": "steps", "I": "inputs", "H": "hidden", "layers": "layers"}
# A cell goes by torch's `mode`. A class's name stands for its first cell: RNN is RNN_TANH.
_MODES = {cell.module: name.upper() for name, cell in reversed(CELLS.items())}
SCAN_LAYERS = {"MINGRU": MinGRU, "LRU": LRU}  # which torch lacks, so they have no `record`
_MODES |= {name.upper(): name.upper() for name in (*CELLS, *SCAN_LAYERS)}


class Workload(NamedTuple):
    cell: str  # as torch's `mode`
    rows: int
    steps: int
    inputs: int
    hidden: int
    layers: int = 1
    backward: bool = True
    gpu_only: bool = False
    done: float = DONE_RATE

    @property
    def record(self) -> Cell:
        return cell_named(self.cell.lower())

    @property
    def weights(self) -> int:
        return self.record.gates * self.hidden * (self.inputs + (2 * self.layers - 1) * self.hidden)

    @property
    def operations(self) -> int:
        """Floating-point operations in the matrix products."""
        return (6 if self.backward else 2) * self.rows * self.steps * self.weights

    @property
    def elements(self) -> int:
        """What must be read or written once: the input, output and weights, and their gradients."""
        forward = self.rows * self.steps * (self.inputs + self.hidden) + self.weights
        return 2 * forward if self.backward else forward


WORKLOADS = {
    "sac": Workload("GRU", 64, 16, 32, 128),  # a SAC batch
    "ant": Workload("LSTM", 1024, 16, 60, 64),  # an Isaac-Ant minibatch
    "legged": Workload("LSTM", 1024, 24, 48, 256),  # locomotion
    "hand": Workload("LSTM", 4096, 4, 256, 1024, gpu_only=True),  # Isaac Lab's Shadow Hand
    "factory": Workload("LSTM", 4, 128, 64, 1024, layers=2),  # Isaac Lab's Factory
    "gear": Workload("LSTM", 64, 512, 64, 256, layers=2),  # Isaac Lab's Gear assembly
    "long_gru": Workload("GRU", 32, 512, 64, 128),  # memory tasks
    "long_lstm": Workload("LSTM", 32, 512, 64, 128),
    "step": Workload("LSTM", 4096, 1, 48, 256, backward=False),  # a rollout step
    "wide_step": Workload("LSTM", 128, 1, 64, 1024, layers=2, backward=False),  # Factory's rollout
}


def quick(device: str) -> list[str]:
    """Lists the workloads whose baselines take seconds on a device, and not minutes."""
    slow = "hand", "factory", "gear", "wide_step"
    return [name for name in WORKLOADS if device == "cuda" or name not in slow]


def named(name: str) -> Workload:
    """Parses a shape: a changed workload such as `sac,H=400`, or `GRU,B=8,T=4,I=3,H=9`.

    The other words are `layers=2`, `done=0.5` and `forward`.
    """
    fields: dict[str, Any] = {}
    for word in name.replace(" ", "").split(","):
        key, _, value = word.partition("=")
        if word in WORKLOADS:
            fields = WORKLOADS[word]._asdict() | fields
        elif word.upper() in _MODES:
            fields["cell"] = _MODES[word.upper()]
        elif word == "forward":
            fields["backward"] = False
        elif key in SIZES and value.isdecimal() and int(value) > 0:
            fields[SIZES[key]] = int(value)
        elif key == "done" and value.replace(".", "", 1).isdecimal() and float(value) <= 1:
            fields["done"] = float(value)
        else:
            raise ValueError(
                f"expected one of {', '.join(WORKLOADS)}; a cell, as {', '.join(sorted(_MODES))}; "
                "B, T, I, H or layers of 1 or more, as in B=64; done from 0 to 1; or forward. "
                f"Found {word!r}"
            )
    if not fields.keys() >= set(Workload._fields[:5]):
        raise ValueError(
            "expected a workload such as sac, or a cell with all of B, T, I and H, as in "
            f"LSTM,B=64,T=16,I=32,H=128. Found {name!r}"
        )
    return Workload(**fields)
