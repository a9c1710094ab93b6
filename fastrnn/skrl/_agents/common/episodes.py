"""What an agent carries from one step to the next."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.replay import States
from fastrnn._rl.statistics import EpisodeStatistics
from fastrnn.skrl._compat.hooks import Observed
from fastrnn.skrl._models import calls


class LiveEpisodes:
    """Holds the recurrent states of the running episodes. An evaluation gets a new one."""

    def __init__(self, models: dict[str, Any], num_envs: int) -> None:
        """Starts from zero states. `models` holds each model that acts, under its first role."""
        self.num_envs, self.timestep = num_envs, 0
        self.states: States = {r: calls.zero_states(m, num_envs) for r, m in models.items()}
        self.statistics: EpisodeStatistics | None = None
        # From acting until recording: what to store, and the states that the step started from.
        self.acted: tuple[dict[str, Tensor], States] | None = None
        self.reached: States = {}  # the states after that step, before any reset
        self.stored_at: int | None = None  # the last step's index in the memory
        self.following: Observed = {}  # the observations after that step
        self.in_doubt = False  # whether the environment may since have been stepped or reset

    def forget(self, where: Tensor) -> None:
        """Zeroes states, but never in place: the caller of `act` holds them too."""
        for role, states in self.states.items():
            self.states[role] = [torch.where(where.view(1, -1, 1), 0, state) for state in states]

    def doubt(self) -> None:
        """Makes the next step check that the environment was not stepped or reset meanwhile."""
        if self.following and self.acted is None and not self.in_doubt:
            self.following = {name: x.clone() for name, x in self.following.items()}
            self.in_doubt = True
