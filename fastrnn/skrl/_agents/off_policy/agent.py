"""The off-policy base: a replay of windows, and gradient steps on the critics and the policy."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from skrl.models.torch import Model
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.finals import FinalObservations
from fastrnn._rl.graphs import CudaGraph
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import weights_of
from fastrnn._rl.replay import Replay, States, Window
from fastrnn.skrl._agents.common import nonfinite
from fastrnn.skrl._agents.common.recurrent import RecurrentAgent
from fastrnn.skrl._agents.common.settings import Settings, read
from fastrnn.skrl._agents.off_policy import checks
from fastrnn.skrl._agents.off_policy.batch import TARGET, Networks, ReplayBatch
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Observed
from fastrnn.skrl._models import calls, sequences
from fastrnn.skrl._models.sequences import Sequences

Losses = Iterator[dict[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class OffPolicySettings(Settings):
    gradient_steps: int
    batch_size: int  # in windows
    polyak: float


class OffPolicyAgent(RecurrentAgent):
    _CRITICS: tuple[str, ...]
    _WITH_TARGETS: tuple[str, ...]  # the roles that a target network follows
    _ACTING = ("policy",)
    _replay: Replay | None = None
    _finals: FinalObservations | None = None
    _steps_taken = 0

    def __init__(
        self,
        *args: Any,
        time_limit_bootstrap: bool | None = None,
        burn_in: int = 0,
        cuda_graph: CudaGraph = "auto",
        **kwargs: Any,
    ) -> None:
        if isinstance(burn_in, bool) or not hasattr(burn_in, "__index__") or burn_in < 0:
            raise ValueError(f"expected burn_in to be a whole number of steps, found {burn_in!r}")
        super().__init__(*args, cuda_graph=cuda_graph, **kwargs)
        self._keeps_finals = time_limit_bootstrap is None or time_limit_bootstrap
        if time_limit_bootstrap is None:
            time_limit_bootstrap = api.BOOTSTRAPS_AT_TIME_LIMITS
        self._time_limit_bootstrap, self._burn_in = time_limit_bootstrap, int(burn_in)
        self._report_tags: dict[bool, tuple[str, ...]] = {}  # as the last eager step left them

    def _losses(self, batch: ReplayBatch, settings: Any) -> Losses:
        """The algorithm. It yields the critics' loss and then the policy's, each by the name of its
        optimizer, and goes on once that has stepped. Then the target networks move.
        """
        raise NotImplementedError

    @property
    def _settings(self) -> Any:
        return read(OffPolicySettings, self.cfg)

    def _start(self) -> None:
        super()._start()
        self._window = Window(self._burn_in, self._length)
        checks.check_agent(self, self._CRITICS, self._window)

    def _why_untrainable(self, rows: int) -> str | None:
        roles = (*self._CRITICS, *(TARGET + role for role in self._WITH_TARGETS))
        parts = {role: self.models.get(role) for role in roles} | {"memory": self.memory}
        if missing := [name for name, part in parts.items() if part is None]:
            return f"expected critics, targets and a memory to train with, found no {missing}"
        least = self._burn_in + 2 * self._length
        if self.memory.num_envs != rows or self.memory.memory_size < least:
            return (
                f"expected a memory with num_envs={rows} and a memory_size of "
                f"{'the burn-in and ' * bool(self._burn_in)}two sequences, {least}, or more; found "
                f"num_envs={self.memory.num_envs} and memory_size={self.memory.memory_size}"
            )
        return None

    @torch.no_grad()
    def _before_storing(self, sample: dict[str, Tensor], finals: Observed | None) -> None:
        replay = self._replay_of_memory()
        if finals and self._keeps_finals:
            if self._finals is None:
                self._finals = FinalObservations({n: self.memory.tensors[n] for n in finals})
            finals, faults = nonfinite.zeroed(finals)
            lost = faults.any(1, keepdim=True).logical_or(sample["terminated"])
            present = sample["truncated"].logical_and(~lost)
            self._finals.add(self.memory.memory_index, finals, present)
        elif self._finals:
            self._finals.present[self.memory.memory_index].fill_(False)
        if replay.at_window_start():
            policy = [sample[name].transpose(0, 1) for name in self._started().to_store()]
            replay.keep_states({"policy": policy} | self._critics_states(replay))
        replay.add_step()

    def _replay_of_memory(self) -> Replay:
        """Whatever else has entered the memory since the last call is a demonstration."""
        memory, replay = self.memory, self._replay
        size, index = memory.memory_size, memory.memory_index
        if replay is None or (not memory.filled and index < replay.written):  # it has been reset
            rows, roles = memory.num_envs, ("policy", *self._CRITICS)
            zeros = {role: calls.zero_states(self.models[role], rows) for role in roles}
            replay = self._replay = Replay(size, rows, self._window, zeros, memory.device)
        added = (index - replay.written) % size
        if memory.filled and replay.written + added < size:
            added += size
        if added or memory.env_index:
            checks.check_demonstration(memory, min(added, size))
            memory.tensors["truncated"][index - 1].fill_(True)
            if self._finals:
                self._finals.present[torch.arange(index - min(added, size), index)] = False
            replay.add_demonstration(added, lambda sample: self._final_states(*sample))
        return replay

    def _critics_states(self, replay: Replay) -> States:
        """They advance a window at a time: one call for L steps, as hand-written ones need."""
        if (sample := replay.since_last_start()) is None:
            return {}
        states = {role: sample.states[role] for role in self._CRITICS if sample.states[role]}
        conditions = functools.partial(self._training_conditions, *self._CRITICS)
        return states and self._graphs.call(
            "advancing the critics", conditions, self._final_states, sample.positions, states
        )

    @torch.no_grad()
    def _final_states(self, positions: Tensor, states: States) -> States:
        inputs, finals = self._gather(positions, train=False), {}
        del inputs["rewards"], inputs["ended"]
        for role, first in states.items():
            with calls.in_training(self.models[role]) as model, self._autocast():
                finals[role] = sequences.advance(model, role, inputs, first, self._length)
        return finals

    def _gather(self, positions: Tensor, train: bool, spare: int | None = None) -> Sequences:
        """The transitions at `positions`, as `ReplayBatch` takes them.

        With `spare` further steps, the final observations are spliced in.
        """
        spliced = None
        if self._finals and spare is not None:
            spliced = self._finals.splice(positions, self._burn_in, spare)
            positions = spliced.positions
        flat, inputs = positions.flatten(), {}
        actions, rewards, terminated, truncated = (
            self._stored(name, flat) for name in ("actions", "rewards", "terminated", "truncated")
        )
        observed = self._stored_observed(flat)
        if self._finals and spliced:
            _, is_final, has_final, inputs["trained"] = (x.view(-1, 1) for x in spliced)
            truncated = torch.where(has_final, is_final, truncated)
            for name, table in self._finals.tables.items():
                finals = table.flatten(0, 1).index_select(0, flat)
                observed[name] = torch.where(is_final, finals, observed[name])
        inputs |= self._scaled(observed, train) | calls.flags(terminated, truncated)
        inputs |= {"taken_actions": actions, "rewards": rewards, "ended": terminated}
        return {name: x.unflatten(0, positions.shape) for name, x in inputs.items()}

    def _update_weights(self) -> None:
        if self.memory is None or self._why_untrainable(self.memory.num_envs):
            return
        if not (replay := self._replay_of_memory()):
            return  # until there is a whole window
        settings, reporting = self._settings, self.write_interval > 0
        delay = getattr(settings, "policy_delay", 1)
        names = {True: "the update", False: "the critics' update"}
        step_for = functools.cache(lambda whole: self._graphed(names[whole], self._gradient_step))
        schedulers = {
            f"Learning / {name.title()} learning rate": scheduler
            for name in ("policy", "critic")
            if (scheduler := getattr(self, f"{name}_scheduler", None))
        }
        spare = self._finals.spare_steps(self._length) if self._finals else None
        for drawn in replay.draw(settings.gradient_steps, settings.batch_size):
            self._steps_taken += 1
            whole = self._steps_taken % delay == 0
            fixed = settings, replay, spare, self._time_limit_bootstrap, reporting, whole
            if (report := step_for(whole)(*fixed, drawn)) is not None:
                self._track(self._report_tags[whole], report)
            for tag, scheduler in schedulers.items():
                scheduler.step()
                if reporting:
                    self.track_data(tag, scheduler.get_last_lr()[0])

    def _gradient_step(
        self,
        settings: Any,
        replay: Replay,
        spare: int | None,
        bootstrap: bool,
        report: bool,
        whole: bool,
        drawn: Tensor,
    ) -> Tensor | None:
        """Unless it is `whole`, the policy and the target networks stay as they are."""
        sample = replay.sample(drawn)
        critics, policy = weights_of(self.critic_optimizer), set(weights_of(self.policy_optimizer))
        unshared = [weight for weight in critics if weight not in policy]
        networks = Networks(self.models, self._CRITICS, unshared, len(unshared) < len(critics))
        stored = self._gather(sample.positions, train=True, spare=spare)
        batch = ReplayBatch(networks, replay.window, stored, sample.states, bootstrap, report)

        algorithm = self._losses(batch, settings)
        while True:
            with self._autocast():
                if not (losses := next(algorithm, None)):
                    break
            self._minimize(losses, settings.grad_norm_clip)
            for name, loss in losses.items():
                batch.track(f"Loss / {name.title()} loss", loss)
            if not whole:
                break
        if whole:
            self._move_targets(settings.polyak)
        self._report_tags[whole] = tuple(batch.report)
        return torch.stack(list(batch.report.values())) if report else None

    def _minimize(self, losses: dict[str, Tensor], limit: float) -> None:
        """They share no weight, so one backward serves them all."""
        optimizers = {name: getattr(self, f"{name}_optimizer") for name in losses}
        first, *others = losses.values()
        total = self.scaler.scale(sum(others, first))
        self._optimizer_steps.backward(total, list(optimizers.values()))
        for name, optimizer in optimizers.items():
            self._optimizer_steps.step(optimizer, self.scaler, limit if name != "entropy" else 0)

    @torch.no_grad()
    def _move_targets(self, polyak: float) -> None:
        """In a launch each, unless they have their own way."""
        for role in self._WITH_TARGETS:
            target, model = self.models[TARGET + role], self.models[role]
            if type(target).update_parameters is Model.update_parameters:
                _torch_private.foreach_lerp_(
                    list(target.parameters()), list(model.parameters()), polyak
                )
            else:
                target.update_parameters(model, polyak=polyak)

    def _training_conditions(self, *roles: str) -> Conditions:
        held = super()._training_conditions(*roles)
        held.add_tensors("the replay", self._replay.tensors() if self._replay is not None else [])
        held.add_tensors("the final observations", self._finals.tensors() if self._finals else [])
        return held
