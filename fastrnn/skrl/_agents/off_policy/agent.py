"""The off-policy base: a replay of windows, and gradient steps on the critics and the policy."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from skrl.models.torch import Model
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.graphs import CudaGraph
from fastrnn._rl.optimizers import weights_of
from fastrnn._rl.replay import Replay, States, Window
from fastrnn.skrl._agents.common import scalers
from fastrnn.skrl._agents.common.agent import RecurrentAgent
from fastrnn.skrl._agents.common.settings import Settings, read
from fastrnn.skrl._agents.off_policy import checks
from fastrnn.skrl._agents.off_policy.batch import TARGET, Networks, ReplayBatch
from fastrnn.skrl._agents.off_policy.memory import ReplayMemory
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
        """Yields the critics' losses, and then the policy's, each keyed by its optimizer's name.

        The generator resumes after those optimizers have stepped. When it ends, the targets are
        updated.
        """
        raise NotImplementedError

    def _settings(self) -> Any:
        return read(OffPolicySettings, self.cfg)

    def _start(self) -> None:
        super()._start()
        window = Window(self._burn_in, self._length)
        checks.check_agent(self, self._CRITICS, window)
        if self.memory is not None and not (self._memory and self._memory.storage is self.memory):
            self._memory = ReplayMemory(self, window, ("policy", *self._CRITICS))

    def _why_untrainable(self, num_envs: int) -> str | None:
        roles = (*self._CRITICS, *(TARGET + role for role in self._WITH_TARGETS))
        parts = {role: self.models.get(role) for role in roles} | {"memory": self.memory}
        if missing := [name for name, part in parts.items() if part is None]:
            return f"expected critics, targets and a memory to train with, found no {missing}"
        least = self._burn_in + 2 * self._length
        if self.memory.num_envs != num_envs or self.memory.memory_size < least:
            return (
                f"expected a memory with num_envs={num_envs} and a memory_size of "
                f"{'the burn-in and ' * bool(self._burn_in)}two sequences, {least}, or more; found "
                f"num_envs={self.memory.num_envs} and memory_size={self.memory.memory_size}"
            )
        return None

    @torch.no_grad()
    def _store(self, sample: dict[str, Tensor], states: States, finals: Observed | None) -> int:
        memory: ReplayMemory = self._memory
        if (replay := memory.catch_up(self._final_states)).at_window_start():
            replay.keep_states(states | self._critics_states(replay))
        return memory.add(sample, finals if self._keeps_finals else None)

    def _critics_states(self, replay: Replay) -> States:
        """Advances the critics' states over the last window.

        It makes one call for the whole window, since hand-written critics take only whole
        sequences.
        """
        if (sample := replay.since_last_start()) is None:
            return {}
        states = {role: sample.states[role] for role in self._CRITICS if sample.states[role]}
        conditions = functools.partial(self._training_conditions, self._CRITICS)
        return states and self._graphs.call(
            "advancing the critics", conditions, self._final_states, sample.positions, states
        )

    @torch.no_grad()
    def _final_states(self, positions: Tensor, states: States) -> States:
        """Returns the networks' states after the stored steps at `positions`."""
        inputs, after = self._sequences(self._memory.windows(positions), learn=False), {}
        for role, first in states.items():
            with calls.in_training(self.models[role]) as model, self._autocast():
                after[role] = sequences.advance(model, role, inputs, first, self._length)
        return after

    def _sequences(self, stored: Sequences, learn: bool) -> Sequences:
        """Turns stored windows into a critic's inputs. `learn` first updates the scalers."""
        observed = {name: stored[name].flatten(0, 1) for name in api.OBSERVED if name in stored}
        for name, x in observed.items() if learn else ():
            scalers.learn_observations(self._scalers()[name], x)
        shape = stored["forget"].shape[:2]
        inputs = {name: x.unflatten(0, shape) for name, x in self._inputs(observed).items()}
        flags = calls.flags(stored["forget"], stored["truncated"])
        return inputs | flags | {"taken_actions": stored["actions"]}

    def _update_weights(self) -> None:
        if self.memory is None or self._why_untrainable(self.memory.num_envs):
            return
        if not (replay := self._memory.catch_up(self._final_states)):
            return  # until there is a whole window
        settings, reporting = self._settings(), self.write_interval > 0
        delay = getattr(settings, "policy_delay", 1)
        names = {True: "the update", False: "the critics' update"}
        step_for = functools.cache(lambda whole: self._graphed(names[whole], self._gradient_step))
        schedulers = {
            f"Learning / {name.title()} learning rate": scheduler
            for name in ("policy", "critic")
            if (scheduler := getattr(self, f"{name}_scheduler", None))
        }
        spare = finals.spare_steps(self._length) if (finals := self._memory.finals) else None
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
        """Updates the critics. With `whole`, it also updates the policy and the target networks."""
        sample = replay.sample(drawn)
        critics, policy = weights_of(self.critic_optimizer), set(weights_of(self.policy_optimizer))
        unshared = [weight for weight in critics if weight not in policy]
        networks = Networks(self.models, self._CRITICS, unshared, len(unshared) < len(critics))
        stored = self._memory.windows(sample.positions, spare)
        inputs = self._sequences(stored, learn=True)
        batch = ReplayBatch(
            networks, replay.window, stored, inputs, sample.states, bootstrap, report
        )

        algorithm = self._losses(batch, settings)
        while True:
            with self._autocast():
                if not (losses := next(algorithm, None)):
                    break
            optimizers = [getattr(self, f"{name}_optimizer") for name in losses]
            self._step.backward(list(losses.values()), optimizers)  # they share no weight
            for optimizer, (name, loss) in zip(optimizers, losses.items(), strict=True):
                self._step.optimize(optimizer, 0 if name == "entropy" else settings.grad_norm_clip)
                batch.track(f"Loss / {name.title()} loss", loss)
            if not whole:
                break
        if whole:
            self._move_targets(settings.polyak)
        self._report_tags[whole] = tuple(batch.report)
        return torch.stack(list(batch.report.values())) if report else None

    @torch.no_grad()
    def _move_targets(self, polyak: float) -> None:
        """Moves each target network's weights towards those of the network that it follows.

        That takes one fused call, unless the target overrides skrl's `update_parameters`.
        """
        for role in self._WITH_TARGETS:
            target, model = self.models[TARGET + role], self.models[role]
            if type(target).update_parameters is Model.update_parameters:
                _torch_private.foreach_lerp_(
                    list(target.parameters()), list(model.parameters()), polyak
                )
            else:
                target.update_parameters(model, polyak=polyak)
