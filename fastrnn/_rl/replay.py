"""Windows over a ring of transitions, with each network's state where one starts.

The agent's own steps are counted from its first, and window w starts at step w * L. It is sampled
only while the ring holds all of its steps. With a burn-in of 2 and L = 3:

    step       0 1 2 3 4 5 6 7 8
    window 0   b b t t t l              b: burn-in, t: trained on, l: lookahead
    window 1         b b t t t l

Demonstrations lie between the agent's steps in the ring. The agent's windows skip them, and each
demonstration has windows of its own.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

States = dict[str, list[Tensor]]  # by role, each [layers, windows, H]


class Window(NamedTuple):
    burn_in: int  # steps replayed without gradient, to bring the stored state up to date
    train: int
    lookahead: int = 1  # the successor of the last step that is trained on

    @property
    def steps(self) -> int:
        return self.burn_in + self.train + self.lookahead


class Sample(NamedTuple):
    positions: Tensor  # [windows, steps], into the ring flattened from [size, num_envs]
    states: States


class Replay:
    """Keeps each window's positions and start states, and draws windows.

    A slot holds one window of every environment. The agent's own windows reuse the first slots in
    turn, and the windows of demonstrations have further slots after those.
    """

    def __init__(
        self, size: int, num_envs: int, window: Window, zeros: States, device: torch.device
    ) -> None:
        self.window, self._size, self._num_envs, self._zeros = window, size, num_envs, zeros
        self.written = 0  # steps that have entered the ring, of either kind
        self._own = self._complete = 0  # the agent's steps, and its whole windows
        self._slots = size // window.train + 2  # a part of a window at either end
        self._positions = torch.zeros(self._slots, window.steps, dtype=torch.long, device=device)
        self._states = {
            role: [s.new_zeros(self._slots, *s.transpose(0, 1).shape) for s in states]
            for role, states in zeros.items()
        }
        self._latest = deque[int](maxlen=window.steps)  # the agent's steps, as counted by `written`
        # The oldest step of each window that can be sampled, in the order of their slots.
        self._oldest_own, self._oldest_demonstrated = deque[int](), deque[int]()

    def __len__(self) -> int:
        return len(self._oldest_own) + len(self._oldest_demonstrated)

    def tensors(self) -> list[Tensor]:
        return [self._positions, *(table for tables in self._states.values() for table in tables)]

    def at_window_start(self) -> bool:
        return self._own % self.window.train == 0

    def keep_states(self, states: States) -> None:
        """Stores the states for the window that begins with the agent's next step."""
        slot = self._own // self.window.train % self._slots
        for role, parts in states.items():
            for table, state in zip(self._states[role], parts, strict=True):
                table[slot] = state.transpose(0, 1)

    def since_last_start(self) -> Sample | None:
        """Returns the previous window's first L steps. Call it where a window starts."""
        if not self._own:
            return None
        slot = (self._own // self.window.train - 1) % self._slots
        states = {r: [t[slot].transpose(0, 1) for t in ts] for r, ts in self._states.items()}
        return Sample(self._of_all_envs(list(self._latest)[-self.window.train :]), states)

    def add_step(self) -> None:
        self._latest.append(self.written)
        self._own += 1
        if self._own == self._complete * self.window.train + self.window.steps:
            self._positions[self._complete % self._slots] = self._of_first_env(list(self._latest))
            self._oldest_own.append(self._latest[0])
            self._complete += 1
        self._advance_ring(1)

    def oldest_windows(self) -> tuple[int, States]:
        """Returns the ring's oldest step that starts a window, and the start states from there on.

        Each is `[windows, num_envs, layers, H]`. The ring must hold no demonstration.
        """
        first, stop = (
            -(-n // self.window.train) for n in (max(self._own - self._size, 0), self._own)
        )
        slots = torch.arange(first, stop, device=self._positions.device) % self._slots
        states = {role: [table[slots] for table in own] for role, own in self._states.items()}
        return first * self.window.train, states

    def add_steps(self, count: int, states: States) -> None:
        """Gives an empty replay the ring's first steps, and states from `oldest_windows`."""
        for role, own in states.items():
            for table, starts in zip(self._states[role], own, strict=True):
                windows = -(-count // self.window.train)
                table[:windows] = starts[:windows]
        for _ in range(count):
            self.add_step()

    def add_demonstration(self, steps: int, final_states: Callable[[Sample], States]) -> None:
        """Makes windows of a demonstration, which is the ring's newest `steps`.

        Its last step ends every episode. So a window that reaches that step can wrap round to the
        demonstration's first step, and every step is trained on.
        """
        length, count = self.window.train, min(steps, self._size)
        first, states, windows = self.written + steps - count, self._zeros, []
        for start in range(0, count, length):
            covered = [first + (start + i) % count for i in range(self.window.steps)]
            windows.append((covered, states))
            states = final_states(Sample(self._of_all_envs(covered[:length]), states))
        windows.sort(key=lambda window: min(window[0]))

        def extended(table: Tensor, new: list[Tensor]) -> Tensor:
            earlier = table[len(table) - len(self._oldest_demonstrated) :]
            return torch.cat([table[: self._slots], earlier, torch.stack(new)])

        self._positions = extended(self._positions, [self._of_first_env(c) for c, _ in windows])
        for role, tables in self._states.items():
            for i, table in enumerate(tables):
                tables[i] = extended(table, [s[role][i].transpose(0, 1) for _, s in windows])
        self._oldest_demonstrated.extend(min(covered) for covered, _ in windows)
        self._advance_ring(steps)

    def draw(self, batches: int, count: int) -> Tensor:
        """Draws `[batches, count]` numbers of windows with replacement, at one cost for any size.

        The window of environment e in slot s has the number `s * num_envs + e`.
        """
        num_envs, demonstrated = self._num_envs, len(self._oldest_demonstrated)
        start, stop = (self._complete - len(self._oldest_own)) * num_envs, self._complete * num_envs
        end, device = stop + demonstrated * num_envs, self._positions.device
        drawn = torch.randint(start, end, (batches, count), device=device)
        own = drawn % (self._slots * num_envs)
        if not demonstrated:
            return own
        return torch.where(drawn < stop, own, drawn + (len(self._positions) * num_envs - end))

    def sample(self, numbers: Tensor) -> Sample:
        first_env = self._positions.index_select(0, numbers // self._num_envs)
        states = {
            role: [table.flatten(0, 1).index_select(0, numbers).transpose(0, 1) for table in tables]
            for role, tables in self._states.items()
        }
        return Sample(first_env + (numbers % self._num_envs)[:, None], states)

    def _advance_ring(self, steps: int) -> None:
        self.written += steps
        for oldest in (self._oldest_own, self._oldest_demonstrated):
            while oldest and oldest[0] < self.written - self._size:
                oldest.popleft()

    def _of_first_env(self, steps: Sequence[int]) -> Tensor:
        positions = torch.tensor(
            [step % self._size * self._num_envs for step in steps], device="cpu"
        )
        return positions.to(self._positions.device, non_blocking=True)

    def _of_all_envs(self, steps: Sequence[int]) -> Tensor:
        environments = torch.arange(self._num_envs, device=self._positions.device)
        return self._of_first_env(steps) + environments[:, None]
