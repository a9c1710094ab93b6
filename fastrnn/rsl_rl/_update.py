"""PPO's gradient steps on rsl_rl 5 and 6, each of which is one CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import rsl_rl.modules
import torch
from torch import Tensor, nn

from fastrnn._rl import ranks, trial, updates
from fastrnn._rl.adapters import decline, is_defined_with, replaced, uncompiled
from fastrnn._rl.graphs import CudaGraph, cuda
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import weights_of
from fastrnn.rsl_rl import _models, _storage, _versions
from fastrnn.rsl_rl._loss import Minibatch, Settings, ppo_loss, sampling_on_device
from fastrnn.rsl_rl._memory import Memory, told

_LEAST_RATE, _MOST_RATE = 1e-5, 1e-2  # of rsl_rl's adaptive schedule
_LOSSES = "value", "surrogate", "entropy"  # as rsl_rl logs them
Stock = Callable[[], Any]  # rsl_rl's own update


class Update:
    """Takes an update's gradient steps. rsl_rl's own update still does all that follows them."""

    def __init__(self, mode: CudaGraph, device: torch.device) -> None:
        self.steps = updates.Steps("rsl_rl's update", mode, device)
        self._device = device
        with torch.inference_mode(False):  # the sums of the losses, and then the learning rate
            self._totals = torch.zeros(len(_LOSSES) + 1, dtype=torch.float64, device=device)
        self._copies = updates.Copies()
        self._was_graphed = False
        self._compared: object = None
        self._discrepancy: str | None = None

    def on_the_last_stream(self) -> contextlib.AbstractContextManager[None]:
        """Runs a trial on the graphs' stream, if the last update was graphed.

        The actor still holds its last distribution, which ties each weight's gradient to that
        stream.
        """
        was_graphed, self._was_graphed = self._was_graphed, False
        return cuda.on_side_stream(self._device) if was_graphed else contextlib.nullcontext()

    def objection(self, ppo: Any, stock: Stock, memories: list[Memory]) -> str | None:
        """Returns why rsl_rl must take the steps itself even on whole rows, or None."""
        if ppo.rnd:
            return "expected no RND, found an rnd_cfg"
        if min(ppo.storage.num_envs // ppo.num_mini_batches, len(ppo.storage.dones)) < 2:
            return "expected at least 2 steps and 2 environments in a minibatch, found fewer"
        if ppo.is_multi_gpu and not is_defined_with(ppo.reduce_parameters, _versions.PPO):
            return "expected rsl_rl's own reduce_parameters, found another"
        if objection := updates.objection_to(ppo.optimizer):
            return objection
        options = [value for value in Settings.of(ppo) if not isinstance(value, float)]
        if not self._discrepancy and options != self._compared:
            self._compared, self._discrepancy = options, self._compare(ppo, stock, memories)
        return self._discrepancy

    def agreed(self, ppo: Any, objection: str | None) -> str | None:
        """Returns an objection if any process has one, and adopts rank 0's learning rate."""
        if not ppo.is_multi_gpu:
            return objection
        own = [bool(objection), ppo.learning_rate * (ppo.gpu_global_rank == 0)]
        torch.distributed.all_reduce(sums := self._totals.new_tensor(own))
        objections, ppo.learning_rate = sums.tolist()
        return objection or ("another process keeps rsl_rl's steps" if objections else None)

    def run(self, ppo: Any, stock: Stock, memories: list[Memory]) -> Any:
        """Runs one update, and returns what rsl_rl's update would return."""
        models, self._was_graphed = [ppo.actor, ppo.critic], self.steps.is_graphed
        if self.steps.is_graphed:  # a graph gains as much, and compiled code cannot be checked
            models = list(map(uncompiled, models))
        for part in nn.ModuleList(models).modules():
            if isinstance(part, rsl_rl.modules.EmpiricalNormalization):  # its deviation is rebound
                self._copies.hold_buffers(part)
        rollout = _storage.rollout(ppo.storage)
        rollout = rollout._replace(  # `compute_returns` may put these in new tensors
            advantages=self._copies.of("advantages", rollout.advantages),
            returns=self._copies.of("returns", rollout.returns),
        )
        if any(masked := list(map(_models.has_users_code, models))):  # it may write to its input
            seen = rollout.observations.named_apply(
                lambda key, x: self._copies.of(("observations", key), x), nested_keys=True
            )
            rollout = rollout._replace(observations=seen)

        def conditions() -> Conditions:
            held = Conditions([("a model's code", masked)])
            held.add_modules(models)
            held.add_tensors("the rollout", _storage.tensors_of(rollout))
            return held

        learn = self._learner(ppo, models, memories, rollout)

        def step(rows: Tensor, settings: Settings) -> None:
            learn(rows, settings)
            for rate in self.steps.fused.rates if settings.adapts_rate else ():
                rate.copy_(self._totals[-1])
            self.steps.fused.twin().step()

        return self._update(ppo, stock, self.steps.prepare(step, ppo.optimizer, conditions))

    def _update(self, ppo: Any, stock: Stock, step: Callable[[Tensor, Settings], None]) -> Any:
        """Calls `step` for each minibatch, and then rsl_rl's update with no minibatch."""
        settings, rows = Settings.of(ppo), torch.arange(ppo.storage.num_envs, device=self._device)
        minibatches = [rows[each] for each in _storage.slices(len(rows), ppo.num_mini_batches)]
        minibatches *= ppo.num_learning_epochs
        self._totals.zero_()[-1].fill_(ppo.learning_rate)
        for minibatch in minibatches:
            step(minibatch, settings)
        *sums, rate = self._totals.tolist()
        if settings.adapts_rate:
            _set_rate(ppo, rate)
        with replaced(ppo.storage, recurrent_mini_batch_generator=lambda *_: ()):
            result = stock()
        sums[-1] *= _versions.ENTROPY_SIGN
        for name, total in zip(_LOSSES, sums, strict=True):
            _versions.losses(result)[name] = total / len(minibatches)
        return result

    def _learner(
        self, ppo: Any, models: list[Any], memories: list[Memory], rollout: Minibatch
    ) -> Callable[[Tensor, Settings], None]:
        """Returns a function that computes one minibatch's gradients and adapts the rate."""
        (actor, critic), masked = models, list(map(_models.has_users_code, models))
        optimizer, world_size = ppo.optimizer, ppo.gpu_world_size if ppo.is_multi_gpu else 1

        def learn(rows: Tensor, settings: Settings) -> None:
            old, shared = _storage.select(rollout, rows), []
            of_actor, of_critic = (
                {"masks": _storage.masks(old.dones) if each else None, "hidden_state": state}
                for each, state in zip(masked, old.states, strict=True)
            )
            mixed = torch.autocast(self._device.type, torch.bfloat16, settings.use_mixed_precision)
            with told(memories) as tell, sampling_on_device(uncompiled(actor)), mixed:
                tell(old.dones)
                actor(old.observations, **of_actor, stochastic_output=True)
                log_prob = actor.get_output_log_prob(old.actions)
                values = critic(old.observations, **of_critic)
                loss, terms = ppo_loss(log_prob, values, actor.output_entropy, old, settings)
                if settings.adapts_rate:
                    new = actor.output_distribution_params
                    with torch.no_grad():
                        shared = [actor.get_kl_divergence(old.distribution_params, new).mean()]
            optimizer.zero_grad()
            loss.backward()
            gradients = [each.grad for each in weights_of(optimizer) if each.grad is not None]
            if any(masked):  # in rsl_rl, later epochs see what a model has written to its input
                for key, seen in old.observations.items(True, True):
                    rollout.observations[key].index_copy_(1, rows, seen.detach())
            ranks.average([*gradients, *shared], world_size)
            for model in models:
                nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
            self._totals[:-1] += torch.stack(terms).detach()
            if shared and (target := settings.desired_kl) is not None:
                falls, rises = shared[0] > target * 2, (shared[0] < target / 2) & (shared[0] > 0)
                updates.adapt_rate(self._totals[-1], falls, rises, _LEAST_RATE, _MOST_RATE)

        return learn

    def _compare(self, ppo: Any, stock: Stock, memories: list[Memory]) -> str | None:
        """Takes rsl_rl's step and ours on a few rows, and returns how they differ, or None."""
        models = [uncompiled(ppo.actor), uncompiled(ppo.critic)]
        masked = any(map(_models.has_users_code, models))

        def theirs() -> Any:
            with _storage.giving_rows(ppo.storage, memories, masked):
                return stock()

        def ours() -> Any:
            learn = self._learner(ppo, models, memories, _storage.rollout(ppo.storage))

            def step(rows: Tensor, settings: Settings) -> None:
                learn(rows, settings)
                if settings.adapts_rate:
                    _set_rate(ppo, self._totals[-1].item())
                ppo.optimizer.step()

            return self._update(ppo, stock, step)

        def on_examples(update: Stock, optimizer: Any) -> list[float]:
            logged = []
            # The small limits lower the rate and clip the gradients. The large ones raise the rate.
            for extreme in (1e-6, 1e6):
                limits = {"max_grad_norm": extreme, "desired_kl": ppo.desired_kl and extreme}
                with _on_an_example(ppo, models), replaced(ppo, optimizer=optimizer, **limits):
                    losses = _versions.losses(update())
                    logged += [*(losses[name] for name in sorted(losses)), ppo.learning_rate]
            return logged

        ways = (functools.partial(on_examples, update) for update in (theirs, ours))
        if found := trial.step_discrepancy(nn.ModuleList(models), ppo.optimizer, *ways):
            found = f"expected the same from rsl_rl's step as from ours, found {found}"
            decline(self, "the gradient steps", "rsl_rl", found)
        return found


def _set_rate(ppo: Any, rate: float) -> None:
    ppo.learning_rate = rate
    for group in ppo.optimizer.param_groups:
        group["lr"] = rate


@contextlib.contextmanager
def _on_an_example(ppo: Any, models: list[Any]) -> Iterator[None]:
    """Makes an update take one step on a few rows, without the other processes."""
    few = _storage.example(ppo.storage)
    # As if the policy had moved since the rollout, so that some ratios and values are clipped.
    moved = torch.arange(few.values.numel(), device=few.values.device).cos().view_as(few.values)
    few.actions_log_prob, few.values = few.actions_log_prob + moved / 2, few.values + moved
    few.distribution_params = tuple(1.1 * part for part in few.distribution_params)
    alone = {"is_multi_gpu": False, "gpu_global_rank": 0, "learning_rate": 1e-3}
    once = {"num_mini_batches": 1, "num_learning_epochs": 1}
    once["use_mixed_precision"] = False  # whose rounding would hide a difference, or pass for one
    with (
        replaced(ppo, storage=few, actor=models[0], critic=models[1], **alone, **once),
        replaced(models[0], update_normalization=lambda _: None),  # which may all-reduce
        replaced(models[1], update_normalization=lambda _: None),
    ):
        yield
