"""Runs one arm's agent on an environment that costs nothing."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import torch
from skrl.agents.torch import ppo, sac
from skrl.memories.torch import RandomMemory
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR

import fastrnn.skrl
from benchmarks.training import models
from benchmarks.workloads import DONE_RATE
from fastrnn._rl.graphs import cuda

EAGER = "fastrnn, eager"  # on a GPU, "fastrnn" is graphed
# The trunk of each arm's models. "stock" is what skrl's documentation teaches.
ARMS = {
    "fastrnn": models.Mixin,
    "stock": models.SegmentLoop,
    EAGER: models.Mixin,
    "stock, mixin models": models.Mixin,
    "stock, no memory": models.Dense,
}
_POOL = 37  # steps of made-up experience, which come round again
WRITE_INTERVAL = 500
_CALLS_TO_CAPTURE = 4


class Workload(NamedTuple):
    agent: str
    observations: int
    actions: int
    rows: int
    memory: int
    cfg: dict[str, Any]

    @property
    def period(self) -> int:
        """The iterations from one update to the next."""
        return self.cfg.get("rollouts", 1)

    @property
    def gradient_steps(self) -> int:
        """The gradient steps in one update."""
        cfg = self.cfg
        return cfg.get("gradient_steps") or cfg["learning_epochs"] * cfg["mini_batches"]


_PPO = {"rollouts": 16, "learning_epochs": 8, "mini_batches": 4, "time_limit_bootstrap": True}
_SAC = {"gradient_steps": 10, "batch_size": 64}
WORKLOADS = {
    "sac": Workload("sac", 32, 6, 128, 1_000, _SAC),
    "ppo": Workload("ppo", 60, 8, 4096, 16, _PPO | {"learning_rate_scheduler": KLAdaptiveLR}),
    "sac, full memory": Workload("sac", 32, 6, 128, 80_000, _SAC),
}


class Session:
    """An agent that is ready to train, with any replay memory already full."""

    def __init__(self, workload: Workload, arm: str, device: torch.device, folder: str) -> None:
        torch.manual_seed(0)
        self.workload, self.arm, self.device, self.timestep = workload, arm, device, 0
        self.agent = _agent(workload, arm, device, folder)
        shape = _POOL, workload.rows
        self._observations = torch.randn(*shape, workload.observations, device=device)
        self._rewards = torch.randn(*shape, 1, device=device)
        self._terminated = torch.rand(*shape, 1, device=device) < DONE_RATE
        self._truncated = torch.zeros_like(self._terminated[0])
        if workload.agent == "sac":
            self._fill()

    def warm_up(self) -> None:
        """Iterates until every graph is captured, and ends with an update."""
        graphed = self.arm == "fastrnn" and cuda.serves(self.device)
        self.iterate(_CALLS_TO_CAPTURE * models.LENGTH if graphed else self.workload.period)
        self.iterate(-self.timestep % self.workload.period)

    def iterate(self, count: int, after: Callable[[str], None] = lambda phase: None) -> None:
        """Acts, records and updates `count` times, as skrl's sequential trainer does."""
        for _ in range(count):
            self._interact(after)
            self.agent.post_interaction(timestep=self.timestep, timesteps=2**31)
            after("updating")
            self.timestep += 1

    def seconds(self, count: int) -> float:
        began = self._now()
        self.iterate(count)
        return self._now() - began

    def seconds_by_phase(self, count: int) -> dict[str, float]:
        """Times each phase. It waits after each, so on a GPU they sum to more than the whole."""
        seconds, began = collections.Counter[str](), self._now()

        def after(phase: str) -> None:
            nonlocal began
            began, before = self._now(), began
            seconds[phase] += began - before

        self.iterate(count, after)
        return dict(seconds)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @torch.no_grad()
    def _interact(self, after: Callable[[str], None]) -> None:
        step, clock = self.timestep % _POOL, {"timestep": self.timestep, "timesteps": 2**31}
        self.agent.pre_interaction(**clock)
        actions, _ = self.agent.act(self._observations[step], None, **clock)
        after("acting")
        self.agent.record_transition(
            observations=self._observations[step],
            states=None,
            actions=actions,
            rewards=self._rewards[step],
            next_observations=self._observations[(step + 1) % _POOL],
            next_states=None,
            terminated=self._terminated[step],
            truncated=self._truncated,
            infos={},
            **clock,
        )
        after("recording")

    def _fill(self) -> None:
        """Fills the replay memory with copies of a few steps."""
        memory, lived = self.agent.memory, 40
        for self.timestep in range(lived):
            self._interact(lambda phase: None)
        ours = isinstance(self.agent, fastrnn.skrl.SAC_RNN)
        for tensor in [*memory.tensors.values(), *([self.agent._memory.forget] if ours else [])]:
            for block in tensor[lived:].split(lived):
                block.copy_(tensor[: len(block)])
        memory.filled, memory.memory_index = True, 0
        if ours:
            for _ in range(lived, memory.memory_size):
                self.agent._memory.replay.add_step()
        self.timestep = lived


def _agent(workload: Workload, arm: str, device: torch.device, folder: str) -> Any:
    spaces = {
        "observation_space": gymnasium.spaces.Box(-10, 10, (workload.observations,)),
        "action_space": gymnasium.spaces.Box(-1, 1, (workload.actions,)),
        "device": device,
    }
    experiment = {"directory": folder, "write_interval": WRITE_INTERVAL, "checkpoint_interval": 0}
    cfg = workload.cfg | {"experiment": experiment}
    scaled = {"observation": workload.observations} | ({"value": 1} if "rollouts" in cfg else {})
    for name, size in scaled.items():
        cfg[f"{name}_preprocessor"] = RunningStandardScaler
        cfg[f"{name}_preprocessor_kwargs"] = {"size": size, "device": device}

    name, keywords = workload.agent.upper(), {}
    package = {"ppo": ppo, "sac": sac}[workload.agent]
    if arm in ("fastrnn", EAGER):  # never "auto", which could time an eager agent as a graphed one
        kind = getattr(fastrnn.skrl, f"{name}_RNN")
        keywords = {"cuda_graph": arm == "fastrnn" and cuda.serves(device)}
    elif ARMS[arm] is models.Dense:
        kind = getattr(package, name)
        if "batch_size" in cfg:  # the same number of transitions
            cfg["batch_size"] *= models.LENGTH
    else:
        kind = getattr(package, f"{name}_RNN")
    agent = kind(
        models=getattr(models, f"for_{workload.agent}")(ARMS[arm], workload.rows, spaces),
        memory=RandomMemory(memory_size=workload.memory, num_envs=workload.rows, device=device),
        cfg=cfg,
        **spaces,
        **keywords,
    )
    agent.init()
    agent.enable_training_mode(True)
    return agent
