"""The shapes that recurrent policies are trained on."""

from typing import NamedTuple

DONE_RATE = 0.005  # the chance that a step ends its episode


class Workload(NamedTuple):
    cell: str
    rows: int
    steps: int
    inputs: int
    hidden: int
    layers: int = 1
    backward: bool = True
    gpu_only: bool = False

    @property
    def operations(self) -> int:
        """Floating-point operations in the matrix products."""
        gates = 4 if self.cell == "LSTM" else 3
        depth = self.inputs + (2 * self.layers - 1) * self.hidden
        forward = 2 * self.rows * self.steps * gates * self.hidden * depth
        return 3 * forward if self.backward else forward


WORKLOADS = {
    "sac": Workload("GRU", 64, 16, 32, 128),  # a SAC batch
    "ant": Workload("LSTM", 1024, 16, 60, 64),  # an Isaac-Ant minibatch
    "legged": Workload("LSTM", 1024, 24, 48, 256),  # locomotion
    "hand": Workload("LSTM", 4096, 4, 256, 1024, gpu_only=True),  # Isaac Lab's Shadow Hand
    "factory": Workload("LSTM", 4, 128, 64, 1024, layers=2),  # Isaac Lab's Factory
    "long_gru": Workload("GRU", 32, 512, 64, 128),  # memory tasks
    "long_lstm": Workload("LSTM", 32, 512, 64, 128),
    "step": Workload("LSTM", 4096, 1, 48, 256, backward=False),  # a rollout step
}
