"""Stores an agent's transitions in skrl's memory, and the flags that reset its models' states."""

from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl._agents.common.packing import Packing
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Observed


class Memory:
    """Holds skrl's memory, and a third flag for each transition.

    Returns read `terminated` and `truncated`, which end an episode. Models read `forget`, which
    zeroes their states after the step: at an episode's end, or wherever a program asks for it.

    Observations that hold `Pixels` are stored as rows of bytes, which `unpacked` turns back.
    """

    @torch.inference_mode(False)
    def __init__(self, agent: Any) -> None:
        self.storage = storage = agent.memory
        self._copies = getattr(agent, "secondary_memories", ())  # a public list of skrl 1.4
        self.size, self.num_envs, self.device = (
            storage.memory_size,
            storage.num_envs,
            storage.device,
        )
        self.forget = torch.zeros(self.size, self.num_envs, 1, dtype=torch.bool, device=self.device)
        spaces = {name: getattr(agent, space) for name, (space, _) in api.OBSERVED.items()}
        packings = {name: Packing(space) for name, space in spaces.items()}
        self.packings = {name: each for name, each in packings.items() if each.saves_memory}
        self.allocate(torch.uint8, **{name: each.row_bytes for name, each in self.packings.items()})
        self.allocate(**spaces, actions=agent.action_space, rewards=1)
        self.allocate(torch.bool, terminated=1, truncated=1)

    def allocate(self, dtype: torch.dtype = torch.float32, **sizes: Any) -> None:
        for name, size in sizes.items():
            if size is not None and name not in self.storage.tensors:
                shaped = isinstance(size, torch.Size)
                self.storage.create_tensor(
                    name=name, size=size, dtype=dtype, keep_dimensions=shaped
                )

    def add(self, sample: dict[str, Tensor]) -> int:
        """Stores a step of every environment, and returns its index."""
        index: int = self.storage.memory_index
        self.forget[index].copy_(sample["forget"])
        self.storage.add_samples(**self.packed(sample))
        for storage in self._copies:
            storage.add_samples(**sample)
        return index

    def packed(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Puts the observations among `rows` in the form in which they are stored."""
        return rows | {n: each.pack(rows[n]) for n, each in self.packings.items() if n in rows}

    def unpacked(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Puts the stored observations among `rows` in float32, as the models read them."""
        return rows | {n: each.unpack(rows[n]) for n, each in self.packings.items() if n in rows}

    def forget_after(self, index: int, where: Tensor, truncate: bool) -> None:
        """Makes the models forget after a stored step. With `truncate`, its episodes end too."""
        for flags in (self.forget, self.storage.tensors["truncated"])[: 1 + truncate]:
            flags[index] |= where.to(self.device)

    def observed(self) -> Observed:
        """Returns the stored observations and any privileged states, as `[size, num_envs, ...]`."""
        return {name: x for name, x in self.storage.tensors.items() if name in api.OBSERVED}

    def tensors(self) -> list[Tensor]:
        """Lists the tensors whose addresses a graph holds fixed."""
        return [self.forget, *self.storage.tensors.values()]


def gather(table: Tensor, positions: Tensor) -> Tensor:
    """Selects from `[size, num_envs, ...]` by positions in its flattened first two axes."""
    return table.flatten(0, 1).index_select(0, positions)
