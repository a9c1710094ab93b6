"""The on-policy base: rollouts whose stored states replay exactly, and epochs over them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn._rl import returns
from fastrnn._rl.graphs import on_host
from fastrnn._rl.windows import Minibatch, Windows
from fastrnn.skrl._agents.common import nonfinite, scalers, schedules
from fastrnn.skrl._agents.common.recurrent import RecurrentAgent, StatesByRole
from fastrnn.skrl._agents.common.settings import Settings, read
from fastrnn.skrl._agents.on_policy import checks
from fastrnn.skrl._compat.hooks import Inputs, Observed
from fastrnn.skrl._models import calls, shared
from fastrnn.skrl._models.states import States

_DEVIATION, _DIVERGENCE = -2, -1  # in a step's report, after its losses


@dataclasses.dataclass(frozen=True)
class OnPolicySettings(Settings):
    rollouts: int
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


class _Diverged(Exception):
    """Ends an epoch. Its argument is the report of the step that was not taken."""


class OnPolicyAgent(RecurrentAgent):
    _SETTINGS: type[OnPolicySettings]
    _ACTING = ("policy", "value")
    optimizer, scheduler = schedules.ReadsRates(), schedules.ReadsRates()

    def _losses(self, batch: RolloutBatch, settings: Any) -> dict[str, Tensor]:
        """The algorithm. Their sum is minimised, and each is reported under its name."""
        raise NotImplementedError

    @property
    def _settings(self) -> Any:
        return read(self._SETTINGS, self.cfg)

    def _start(self) -> None:
        calls.check_unclipped(self.value, "value")
        super()._start()
        self._windows: Windows | None = None
        self._rollout = 0  # skrl's count of steps towards the next update
        if self.memory is not None:
            states = {name: state.shape[1:] for name, state in self._started().to_store().items()}
            columns = (
                "log_prob",
                "values",
                "final_values",
                "returns",
                "advantages",
                "loss_weights",
            )
            self._allocate(torch.float32, **dict.fromkeys(columns, 1), **states)
            self.memory.reset()

    def _why_untrainable(self, rows: int) -> str | None:
        if self.value is None or self.memory is None:
            missing = "value model" if self.value is None else "memory"
            return f"expected a value model and a memory to train with, found no {missing}"
        rollouts = self._settings.rollouts
        if (self.memory.memory_size, self.memory.num_envs) != (rollouts, rows):
            return (
                f"expected a memory of one rollout, memory_size={rollouts} and num_envs={rows}, "
                f"found memory_size={self.memory.memory_size} and num_envs={self.memory.num_envs}"
            )
        return None

    def _model_inputs(self, observed: Observed) -> Inputs:
        """For a call of the policy, and one of the value straight after it."""
        return self._scaled(observed) | shared.for_both_heads(self.policy, self.value)

    def _also_to_store(self, inputs: Inputs, states: States, acted: dict[str, Inputs]) -> Inputs:
        values, acted["value"] = self._values(inputs, states)
        return {"log_prob": acted["policy"]["log_prob"], "values": values}

    def _values(self, inputs: Inputs, states: States) -> tuple[Tensor, Inputs]:
        with self._autocast():
            values, outputs = calls.act(self.value, inputs | states.inputs("value"), "value")
        if values.shape != (states.rows, 1):
            raise ValueError(
                f"expected values of shape {[states.rows, 1]}, found {[*values.shape]}"
            )
        return self._value_preprocessor(values.float(), inverse=True), outputs

    @torch.no_grad()
    def _values_ahead(self, observed: Observed, own: StatesByRole) -> tuple[Tensor, Tensor]:
        """The values of observations that follow the last step, and where those were finite."""
        observed, faults = nonfinite.zeroed(observed)
        states, inputs = self._started().holding(own), self._model_inputs(observed)
        if self.policy is self.value:  # which may keep its trunk from the policy's call
            with self._autocast():
                calls.act(self.policy, inputs | states.inputs("policy"), "policy")
        return self._values(inputs, states)[0], ~faults.any(1, keepdim=True)

    def _before_storing(self, sample: dict[str, Tensor], finals: Observed | None) -> None:
        sample["final_values"] = sample["values"]
        if finals and self._settings.time_limit_bootstrap:
            values, finite = self._graphs.call(
                "valuing final observations",
                self._acting_conditions,
                self._values_ahead,
                finals,
                self._started().own(),
            )
            sample["final_values"] = torch.where(finite, values, sample["values"])
        if self._windows is None:
            rollouts, rows = self.memory.memory_size, self.memory.num_envs
            self._windows = Windows(rollouts, rows, self._length, self.memory.device)
            checks.check_sequences(rollouts, rows, self._length, self._settings.mini_batches)
            self._ratio_check = checks.RatioCheck(self.policy, self.device)

    def _update_weights(self) -> None:
        assert self._windows is not None
        settings, scheduler = self._settings, vars(self).get("scheduler")
        has_spread = len(self.memory) > 1  # one transition has no variance to scale by
        self._write_targets(settings, has_spread)
        step = self._graphed("the update", self._gradient_step)
        taken, reports = list[Tensor](), list[Tensor]()
        for epoch in range(settings.learning_epochs):
            reports = []
            for chosen in self._windows.shuffled(settings.mini_batches):
                try:
                    reports.append(step(settings, self._windows, chosen))
                except _Diverged as stop:
                    reports.append(stop.args[0])
                    break
                taken.append(reports[-1])
            if epoch == 0 and not settings.mixed_precision:
                self._ratio_check.add(reports[0][_DIVERGENCE])
            if scheduler:
                self._step_scheduler(scheduler, reports)
        if has_spread:  # only now: the stored states and log-probabilities hold for the old scalers
            self._scaled(self._stored_observed(slice(len(self.memory))), train=True)

        if taken:
            self._track(self._loss_tags, torch.stack(taken).mean(0)[:_DEVIATION])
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
        fused = self._optimizer_steps.is_fused(scheduler.optimizer)
        if fused and type(scheduler).step is KLAdaptiveLR.step:
            schedules.adapt_on_device(scheduler, divergence)
        else:
            scheduler.step(divergence.item())

    @torch.no_grad()
    def _write_targets(self, settings: OnPolicySettings, has_spread: bool) -> None:
        self.value.eval()
        last_values, last_finite = self._values_ahead(self._following, self._started().own())
        self.value.train()

        names = ("rewards", "values", "final_values", "terminated", "truncated")
        rewards, values, final_values, terminated, truncated = map(
            self.memory.get_tensor_by_name, names
        )
        finite = torch.cat([rewards.isfinite(), last_finite[None]])
        done, later = terminated | truncated, torch.cat([values[1:], last_values[None]])
        usable = returns.usable_steps(finite[:-1], finite[1:], done)
        later = returns.successor_values(
            final_values, later, terminated, truncated, settings.time_limit_bootstrap
        )
        rest = values, later, usable, done, settings.discount_factor, settings.gae_lambda
        advantages, scaler = returns.estimate_advantages(rewards, *rest), self._value_preprocessor
        usual = returns.estimate_advantages(scalers.clip_outliers(scaler, rewards), *rest)
        for name, raw, seen in (
            ("values", values, values),
            ("returns", advantages + values, usual + values),
        ):
            if has_spread:
                scalers.learn(scaler, seen)
            self.memory.set_tensor_by_name(name, scaler(raw))
        if has_spread:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        self.memory.set_tensor_by_name("advantages", advantages)
        self.memory.set_tensor_by_name("loss_weights", returns.loss_weights(usable))

    def _gradient_step(self, settings: Any, windows: Windows, chosen: Tensor) -> Tensor:
        optimizer, minibatch = vars(self)["optimizer"], windows.minibatch(chosen)
        with self._autocast():
            batch = self._replay(minibatch)
            losses = self._losses(batch, settings)
            first, *others = losses.values()
            loss = sum(others, first)
            with torch.no_grad():
                deviation = minibatch.mean(self.policy.distribution(role="policy").stddev)
                # An estimate of the KL divergence from the rollout's policy.
                divergence = minibatch.mean(batch.log_ratio.exp() - 1 - batch.log_ratio)
                report = torch.stack([*losses.values(), deviation, divergence])
        self._loss_tags = tuple(f"Loss / {name.title()} loss" for name in losses)
        # The divergence goes with the gradients, so every process makes the same decisions.
        self._optimizer_steps.backward(self.scaler.scale(loss), [optimizer], report[_DIVERGENCE])

        def stop_if_diverged() -> None:
            if report[_DIVERGENCE].item() > settings.kl_threshold:
                raise _Diverged(report.clone())

        if settings.kl_threshold:
            on_host(stop_if_diverged)
        self._optimizer_steps.step(optimizer, self.scaler, settings.grad_norm_clip)
        return report

    def _replay(self, minibatch: Minibatch) -> RolloutBatch:
        def stored(name: str) -> Tensor:
            return self._stored(name, minibatch.positions)

        inputs = self._model_inputs(self._stored_observed(minibatch.positions))
        flags = calls.flags(stored("terminated"), stored("truncated"))
        own = self._started().stored_inputs(self._stored, minibatch.positions, self._length, flags)
        taken, weights = {"taken_actions": stored("actions")}, stored("loss_weights")
        _, outputs = calls.act(self.policy, inputs | taken | own["policy"], "policy")
        values, _ = calls.act(self.value, inputs | own["value"], "value")
        return RolloutBatch(
            # In the padding it might overflow.
            log_ratio=minibatch.without_padding(outputs["log_prob"] - stored("log_prob")),
            advantages=stored("advantages"),
            values=values,
            rollout_values=stored("values"),
            returns=stored("returns"),
            entropy=lambda: self.policy.get_entropy(role="policy"),
            mean=lambda losses: minibatch.mean(losses.reshape(len(weights), -1) * weights),
        )
