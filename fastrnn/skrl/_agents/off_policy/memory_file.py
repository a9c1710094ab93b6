"""Saves an off-policy agent's replay memory with its recurrent states, and loads it into another.

The file is NumPy's `.npz`, which is written and read one array at a time. It holds the agent's own
steps, and no demonstrations. Its arrays are:

    about              the format, the sequence length, the oldest step's row, the number of steps
                       from that one on, and the caller's count of timesteps
    steps/NAME         [rows, num_envs, ...]: a table of the ring
    has_final          [rows, num_envs]: the truncated steps whose final observation is known
    finals/NAME        [count, ...]: those final observations
    states/ROLE/I      [windows, num_envs, layers, H]: the states that each window starts from

The ring that loads it may have any size.
"""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn import _files
from fastrnn._rl.finals import FinalObservations
from fastrnn.skrl._agents.off_policy.memory import ReplayMemory

_FORMAT = 1
_ROWS_A_COPY = 256  # so that no second copy of a large table is made


def save(agent: Any, path: Path, timestep: int) -> None:
    """Writes the memory whole or not at all. `timestep` counts the steps that the run has taken."""
    memory = agent._memory
    replay, rows = memory.replay, len(memory.storage) // memory.num_envs
    first, states = replay.oldest_windows()
    about = _FORMAT, replay.window.train, first % memory.size, replay.written - first, timestep
    tensors = {f"steps/{name}": table[:rows] for name, table in _tables(memory).items()}
    tensors |= {f"states/{r}/{i}": x for r, own in states.items() for i, x in enumerate(own)}
    if finals := memory.finals:
        tensors["has_final"] = present = finals.present[:rows]
        tensors |= {f"finals/{name}": x[:rows][present] for name, x in finals.tables.items()}
    arrays: dict[str, Any] = {name: x.cpu().numpy() for name, x in tensors.items()}
    with _files.drafting(path) as draft:
        np.savez(draft, about=np.array(about), **arrays)


def load(agent: Any, path: Path, timestep: int) -> int:
    """Fills an empty memory with the steps taken before `timestep`, and returns their number.

    The episodes that were under way count as truncated. Raises ValueError if the file is damaged,
    or does not fit the agent.
    """
    agent._memory.catch_up(agent._final_states)  # which makes its replay
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return _fill(agent._memory, stored, timestep)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is damaged, or does not fit the configuration ({error}): move it away to go "
            "on with an empty replay memory"
        ) from error


def _fill(memory: ReplayMemory, stored: Any, timestep: int) -> int:
    replay = memory.replay
    assert replay is not None
    form, length, oldest, steps, saved_at = stored["about"].tolist()
    if (form, length) != (_FORMAT, replay.window.train):
        raise ValueError(f"it has format {form}, and sequences of {length} steps")
    steps -= max(saved_at - timestep, 0)
    skipped = max(-(-(steps - memory.size) // length), 0)  # whole windows, for a smaller ring
    if (steps := steps - skipped * length) <= 0:
        return 0

    def read(name: str, like: Tensor, leading_axes: int = 1) -> Tensor:
        found = torch.from_numpy(stored[name])
        if found.shape[1:] != (expected := like.shape[leading_axes:]):
            raise ValueError(f"a row of {name} is {[*found.shape[1:]]}, and not {[*expected]}")
        return found

    rows = (oldest + skipped * length + torch.arange(steps)) % len(stored["steps/forget"])
    for name, table in _tables(memory).items():
        source = read(f"steps/{name}", table)
        for target, some in zip(
            *(x.split(_ROWS_A_COPY) for x in (table[:steps], rows)), strict=True
        ):
            target.copy_(source[some])
    if "has_final" in stored:
        memory.finals = finals = FinalObservations(memory.observed())
        present = read("has_final", finals.present)
        numbers = (present.flatten().cumsum(0) - 1).view_as(present)[rows][present[rows]]
        finals.present[:steps] = present[rows]
        for name, table in finals.tables.items():
            table[finals.present] = read(f"finals/{name}", table, 2)[numbers].to(table)
    _, empty = replay.oldest_windows()
    replay.add_steps(
        steps,
        {
            role: [read(f"states/{role}/{i}", like)[skipped:] for i, like in enumerate(own)]
            for role, own in empty.items()
        },
    )
    memory.storage.filled, memory.storage.memory_index = steps == memory.size, steps % memory.size
    memory.forget_after(steps - 1, torch.ones_like(memory.forget[0]), truncate=True)
    return int(steps)


def _tables(memory: ReplayMemory) -> dict[str, Tensor]:
    return {**memory.storage.tensors, "forget": memory.forget}
