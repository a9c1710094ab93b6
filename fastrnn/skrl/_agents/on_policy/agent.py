"""The on-policy base: it values each step of a rollout, and then trains on it for some epochs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn._rl.graphs import on_host
from fastrnn._rl.replay import States
from fastrnn._rl.rollout import Minibatch
from fastrnn.skrl._agents.common import nonfinite, schedules
from fastrnn.skrl._agents.common.agent import RecurrentAgent
from fastrnn.skrl._agents.common.memory import gather
from fastrnn.skrl._agents.common.settings import Settings, read
from fastrnn.skrl._agents.on_policy import checks
from fastrnn.skrl._agents.on_policy.memory import RolloutMemory
from fastrnn.skrl._compat import api, private
from fastrnn.skrl._compat.hooks import Inputs, Observed
from fastrnn.skrl._models import calls, shared

_DIVERGENCE, _DEVIATION = -2, -1  # in a step's report, after its losses


@dataclasses.dataclass(frozen=True)
class OnPolicySettings(Settings):
    learning_epochs: int
    mini_batches: int
    gae_lambda: float = dataclasses.field(compare=False)  # no graph holds it, so it may vary
    kl_threshold: float  # off if 0
    time_limit_bootstrap: bool


class RolloutBatch(NamedTuple):
    """A minibatch, as the models see it now. Tensors are `[rows, 1]`."""

    log_ratio: Tensor  # of the actions' probabilities, now and in the rollout
    advantages: Tensor
    values: Tensor
    rollout_values: Tensor
    returns: Tensor
    entropy: Callable[[], Tensor]
    mean: Callable[[Tensor], Tensor]  # over the steps that count
    report: dict[str, Tensor]  # what an algorithm logs beside its losses, by tag


class _Diverged(Exception):
    """Ends an epoch. Its argument is the report of the step that was not taken."""


class OnPolicyAgent(RecurrentAgent):
    _SETTINGS: type[OnPolicySettings]
    _ACTING = ("policy", "value")
    optimizer, scheduler, checkpoint_modules = (schedules.ReadsRates() for _ in range(3))

    def _losses(self, batch: RolloutBatch, settings: Any) -> dict[str, Tensor]:
        """Computes the algorithm's losses. Their sum is minimised, and each is reported by name."""
        raise NotImplementedError

    def _start(self) -> None:
        calls.check_unclipped(self.value, "value")
        super()._start()
        private.start_rollout(self)
        self._ratio_check: checks.RatioCheck | None = None
        if self.memory is not None:
            self._memory = RolloutMemory(self, self._live().states, self._length)

    def _why_untrainable(self, num_envs: int) -> str | None:
        if self.value is None or self.memory is None:
            missing = "value model" if self.value is None else "memory"
            return f"expected a value model and a memory to train with, found no {missing}"
        rollouts, memory = api.read_configuration(self.cfg)["rollouts"], self.memory
        if (memory.memory_size, memory.num_envs) != (rollouts, num_envs):
            return (
                f"expected a memory of one rollout, memory_size={rollouts} and num_envs={num_envs}"
                f", found memory_size={memory.memory_size} and num_envs={memory.num_envs}"
            )
        return None

    def _scalers(self) -> dict[str, Any]:
        return super()._scalers() | {"values": private.value_scaler(self)}

    def _inputs(self, observed: Observed) -> Inputs:
        """Makes the inputs for a call of the policy, and one of the value straight after it."""
        return super()._inputs(observed) | shared.for_both_heads(self.policy, self.value)

    def _also_act(self, inputs: Inputs, states: States, returned: Any) -> dict[str, Tensor]:
        values, outputs = self._values(inputs, states)
        returned.setdefault("value" if "value" in states else "policy", []).append(outputs)
        return {"log_prob": returned["policy"][0]["log_prob"], "values": values}

    def _values(self, inputs: Inputs, states: States) -> tuple[Tensor, Inputs]:
        own = states.get("value", states["policy"])  # a shared model's are under its first role
        with self._autocast():
            values, outputs = calls.act(self.value, inputs, "value", own)
        if values.shape != (expected := (len(inputs[api.OBSERVATIONS]), 1)):
            raise ValueError(f"expected values of shape {[*expected]}, found {[*values.shape]}")
        return private.value_scaler(self)(values.float(), inverse=True), outputs

    @torch.no_grad()
    def _values_ahead(self, observed: Observed, states: States) -> tuple[Tensor, Tensor]:
        """Values the observations that follow the last step, and tells where both were finite."""
        observed, faults = nonfinite.zeroed(observed)
        inputs = self._inputs(observed)
        if self.policy is self.value:  # which may keep its trunk from the policy's call
            with self._autocast():
                calls.act(self.policy, inputs, "policy", states["policy"])
        values, _ = self._values(inputs, states)
        return values, values.isfinite() & ~faults.any(1, keepdim=True)

    def _store(self, sample: dict[str, Tensor], states: States, finals: Observed | None) -> int:
        memory: RolloutMemory = self._memory
        cfg, sample["final_values"] = api.read_configuration(self.cfg), sample["values"]
        if self._ratio_check is None:
            checks.check_sequences(memory.size, memory.num_envs, self._length, cfg["mini_batches"])
            self._ratio_check = checks.RatioCheck(self.policy, self.device)
        if finals and cfg["time_limit_bootstrap"]:
            call = self._acting_conditions, self._values_ahead, finals, self._live().reached
            values, finite = self._graphs.call("valuing final observations", *call)
            sample["final_values"] = torch.where(finite, values, sample["values"])
        return memory.add(sample | memory.named(states))

    def _update_weights(self) -> None:
        settings, scheduler = read(self._SETTINGS, self.cfg), vars(self).get("scheduler")
        memory, live, own_scalers = self._memory, self._paused or self._live(), self._scalers()
        self.value.eval()
        last_values = self._values_ahead(live.following, live.states)
        self.value.train()
        with torch.no_grad():
            explained = memory.finish(*last_values, settings, own_scalers)
        self._track(("Value / Explained variance",), explained[None])
        step = self._graphed("the update", self._gradient_step)
        taken, reports = list[Tensor](), list[Tensor]()
        for epoch in range(settings.learning_epochs):
            reports = []
            for chosen in memory.rollout.shuffled(settings.mini_batches):
                try:
                    reports.append(step(settings, memory, chosen))
                except _Diverged as stop:
                    reports.append(stop.args[0])
                    break
                taken.append(reports[-1])
            if epoch == 0 and self._ratio_check and not settings.mixed_precision:
                self._ratio_check.add(reports[0][_DIVERGENCE])
            if scheduler:
                self._step_scheduler(scheduler, reports)
        # Update the scalers last, since the stored states and log-probabilities need the old ones.
        memory.update_scalers(own_scalers)

        if taken:
            self._track(self._report_tags, torch.stack(taken).mean(0)[:_DEVIATION])
        if reports:
            self._track(("Policy / Standard deviation",), reports[-1][_DEVIATION, None])
        if scheduler:
            rate = torch.empty(1, dtype=torch.float64, device=self.device)
            self._track(("Learning / Learning rate",), rate.fill_(scheduler.get_last_lr()[0]))

    def _step_scheduler(self, scheduler: Any, reports: list[Tensor]) -> None:
        if not isinstance(scheduler, KLAdaptiveLR):
            scheduler.step()
            return
        divergence = torch.stack(reports)[:, _DIVERGENCE].mean()
        fused = scheduler.optimizer in self._step.fused
        if fused and type(scheduler).step is KLAdaptiveLR.step:
            schedules.adapt_on_device(scheduler, divergence)
        else:
            scheduler.step(divergence.item())

    def _gradient_step(self, settings: Any, memory: RolloutMemory, chosen: Tensor) -> Tensor:
        optimizer, minibatch = vars(self)["optimizer"], memory.rollout.minibatch(chosen)
        with self._autocast():
            batch = self._replay(memory, minibatch)
            losses = self._losses(batch, settings)
            logged = {f"Loss / {name.title()} loss": x for name, x in losses.items()} | batch.report
            with torch.no_grad():
                deviation = minibatch.mean(self.policy.distribution(role="policy").stddev)
                # An estimate of the KL divergence from the rollout's policy.
                divergence = minibatch.mean(batch.log_ratio.exp() - 1 - batch.log_ratio)
                report = torch.stack([*logged.values(), divergence, deviation])
        self._report_tags = *logged, "Policy / KL divergence"
        # The divergence goes with the gradients, so every process makes the same decisions.
        self._step.backward(list(losses.values()), [optimizer], report[_DIVERGENCE])

        def stop_if_diverged() -> None:
            if report[_DIVERGENCE].item() > settings.kl_threshold:
                raise _Diverged(report.clone())

        if settings.kl_threshold:
            on_host(stop_if_diverged)
        self._step.optimize(optimizer, settings.grad_norm_clip)
        return report

    def _replay(self, memory: RolloutMemory, minibatch: Minibatch) -> RolloutBatch:
        """Runs both models over a minibatch, from the stored states."""
        positions, stored, observed = minibatch.positions, minibatch.columns, memory.observed()
        unscaled = {n: gather(x, positions) for n, x in observed.items() if n not in stored}
        inputs = self._inputs(memory.unpacked(unscaled))
        inputs |= {name: stored[name] for name in observed if name in stored}  # already scaled
        states = {r: memory.start_states(self.models[r], r, positions) for r in self._live().states}
        flags = calls.flags(stored["forget"], stored["truncated"])
        own = {role: {"rnn": each, **flags} if each else {} for role, each in states.items()}
        taken, weights = {"taken_actions": stored["actions"]}, stored["loss_weights"]
        _, outputs = calls.act(self.policy, inputs | taken | own["policy"], "policy")
        values, _ = calls.act(self.value, inputs | own.get("value", own["policy"]), "value")
        return RolloutBatch(
            # The ratio might overflow in the padding.
            log_ratio=minibatch.without_padding(outputs["log_prob"] - stored["log_prob"]),
            advantages=stored["advantages"],
            values=values,
            rollout_values=stored["values"],
            returns=stored["returns"],
            entropy=lambda: self.policy.get_entropy(role="policy"),
            mean=lambda losses: minibatch.mean(losses.reshape(len(weights), -1) * weights),
            report={},
        )
