"""rl_games' PPO agents and central value, with gradient steps that are CUDA graphs.

The losses stay rl_games' own. Each class here is inserted between rl_games' class and any subclass
that the user has written.
"""

import functools
from typing import Any

import torch
from rl_games.algos_torch import a2c_continuous, a2c_discrete, central_value
from rl_games.common import a2c_common
from torch import Tensor

from fastrnn._rl.adapters import (
    decline,
    insert_base,
    is_defined_with,
    never_calls_its_base,
    replaced,
)
from fastrnn._rl.updates import Steps
from fastrnn.rl_games import _schedule
from fastrnn.rl_games._step import Step, moves_statistics

_DIVERGENCE, _RATE = 3, 4  # their places in an agent's `train_result`


def serve(agent: Any, central: Any, has_memory: bool) -> None:
    """Gives a recurrent PPO agent graphed steps. Players and other agents stay as they are."""
    if not isinstance(agent, a2c_common.A2CBase):
        return
    mode, device = agent.config.get("cuda_graph", "auto"), torch.device(agent.ppo_device)
    steps = Steps("rl_games' update", mode, device)
    if not has_memory:
        if mode is True:
            steps.refuse("expected a network with a memory that fastrnn serves, found none")
        return
    if not isinstance(agent, (Continuous._STOCK, Discrete._STOCK)):
        steps.refuse(f"expected one of rl_games' PPO agents, found {type(agent).__name__}")
    for owner in (agent, central):
        for ours in (Continuous, Discrete, CentralValue):
            if isinstance(owner, ours.__bases__[-1]):
                insert_base(owner, ours)
                owner._graphed = Step(ours.TITLE, mode, device)


class _Agent(a2c_common.A2CBase):
    """What the continuous and the discrete agent have in common."""

    TITLE = "rl_games' update"
    _graphed: Step
    _entropy_coef: Tensor | None = None

    def train_epoch(self) -> Any:
        if never_calls_its_base(self, "calc_gradients"):
            self._graphed.steps.refuse("expected rl_games' own calc_gradients, found another")
        with self._graphed.update(self._has_stock_loop()):
            return super().train_epoch()

    def calc_gradients(self, input_dict: dict[str, Any]) -> None:
        if not self._takes_our_step():
            return super().calc_gradients(input_dict)  # type: ignore[no-any-return]
        numbers: dict[str, Any] = {"last_lr": None}  # those that a schedule changes
        if getattr(self.scheduler, "apply_to_entropy", False):
            if self._entropy_coef is None:
                self._entropy_coef = torch.empty((), device=self.ppo_device)
            numbers["entropy_coef"] = self._entropy_coef.fill_(self.entropy_coef)
        result = self._graphed(self, self._graphed_step, input_dict, self._rate_limits(), **numbers)
        self.train_result = *result[:_RATE], self.last_lr, *result[_RATE + 1 :]

    def set_train(self) -> None:
        """Skips the call if the model is already training.

        From 1.6.5, rl_games makes it before each step, and it takes as long as the step's other
        Python.
        """
        if not (self._graphed.is_under_way and moves_statistics(self.model)):
            super().set_train()

    def _has_stock_loop(self) -> bool:
        """Tells whether only rl_games' code and ours runs between two steps."""
        return (
            is_defined_with(super().train_epoch, a2c_common.A2CBase)
            and is_defined_with(self.set_train, _Agent)
            and is_defined_with(self.update_lr, a2c_common.A2CBase)
            and is_defined_with(self.train_actor_critic, self._STOCK)
            and is_defined_with(self.calc_gradients, _Agent)
        )

    def _takes_our_step(self) -> bool:
        # A user's version of either method may keep numbers in Python, or set the learning rate on
        # `FusedAdam`'s twin, where it would be lost.
        if not is_defined_with(self.trancate_gradients_and_step, a2c_common.A2CBase):
            cause = "expected rl_games' own trancate_gradients_and_step, found another"
        elif not is_defined_with(super().calc_gradients, self._STOCK):
            cause = "expected rl_games' own calc_gradients, found another"
        elif self.use_diagnostics:
            cause = "expected use_diagnostics to be False, since they keep each minibatch's values"
        else:
            return bool(self._graphed.serves(self))
        self._graphed.steps.refuse(cause)
        return False

    def _rate_limits(self) -> _schedule.Limits | None:
        """Returns the schedule's limits if the graphed step adapts the rate, or else None."""
        return None

    def _graphed_step(self, batch: dict[str, Any], limits: _schedule.Limits | None) -> list[Any]:
        with replaced(self, last_lr=self._graphed.steps.fused.rates[0]):
            super().calc_gradients(batch)
        result = [x.detach() if isinstance(x, Tensor) else x for x in self.train_result]
        result[_RATE] = None
        return result


class Discrete(_Agent, a2c_discrete.DiscreteA2CAgent):
    _STOCK = a2c_discrete.DiscreteA2CAgent


class Continuous(_Agent, a2c_continuous.A2CAgent):
    """The continuous agent. It also adapts the rate on the device, to save a read a minibatch."""

    _STOCK = a2c_continuous.A2CAgent
    _schedules = _adapts = False
    _rates: Tensor | None = None  # the last step's and the next one's, on the device
    last_lr: float
    entropy_coef: float

    def train_epoch(self) -> Any:
        if not self._may_schedule():
            return super().train_epoch()
        with replaced(self, schedule_type=None, _schedules=True, _adapts=False):
            try:
                *result, last_rate, factor = super().train_epoch()
            finally:
                if self._adapts and self._rates is not None:
                    last_rate, self.last_lr = self._rates.tolist()
                    self.update_lr(self.last_lr)
                    self._graphed.steps.fused.send_rates()  # to update its record of the rates
        return *result, last_rate, factor

    def calc_gradients(self, input_dict: dict[str, Any]) -> None:
        if self._schedules and not self._adapts and self._may_adapt():
            if self._rates is None:
                self._rates = torch.empty(2, dtype=torch.float64, device=self.ppo_device)
            self._rates.fill_(self.last_lr)
            self._adapts = True
        super().calc_gradients(input_dict)
        if self._schedules and not self._adapts:  # as rl_games' loop would
            blind = _schedule.ignores_divergence(self.scheduler)
            divergence = 0.0 if blind else self.train_result[_DIVERGENCE].item()
            now = self.last_lr, self.entropy_coef, self.epoch_num, 0, divergence
            self.last_lr, self.entropy_coef = self.scheduler.update(*now)
            self.update_lr(self.last_lr)

    def _may_schedule(self) -> bool:
        """Tells whether only rl_games' own loop would read the rate between two minibatches."""
        if self.schedule_type != "legacy" or self.multi_gpu or not self._has_stock_loop():
            return False
        if _schedule.ignores_divergence(self.scheduler) or _schedule.is_restated(self.scheduler):
            return self._takes_our_step()
        reason = "expected the rates of rl_games' AdaptiveScheduler in version 1.6, found others"
        if self._graphed.steps.is_graphed:
            decline(self, "the schedule of the rate", "rl_games", reason)
        return False

    def _may_adapt(self) -> bool:
        """Tells whether the graphed step can adapt the rate.

        Just after a restore it cannot, because the optimizer's rate may differ from the agent's.
        """
        rates = {group["lr"] for group in self.optimizer.param_groups}
        return rates == {self.last_lr} and not _schedule.ignores_divergence(self.scheduler)

    def _rate_limits(self) -> _schedule.Limits | None:
        return _schedule.limits_of(self.scheduler) if self._adapts else None

    def _graphed_step(self, batch: dict[str, Any], limits: _schedule.Limits | None) -> list[Any]:
        result = super()._graphed_step(batch, limits)
        if limits and self._rates is not None:
            last, following = self._rates.unbind()
            last.copy_(following)
            _schedule.adapt(following, result[_DIVERGENCE], limits)
            for rate in self._graphed.steps.fused.rates:
                rate.copy_(following)
        return result


class CentralValue(central_value.CentralValueTrain):
    """The central value's trainer, which reads its losses from the device once an update."""

    TITLE = "the update of rl_games' central value"
    _graphed: Step

    def train_net(self) -> Any:
        if never_calls_its_base(self, "calc_gradients"):
            self._graphed.steps.refuse("expected rl_games' own calc_gradients, found another")
        stock = central_value.CentralValueTrain
        sums = all(is_defined_with(each, stock) for each in (self.train_critic, super().train_net))
        with self._graphed.update(sums and is_defined_with(self.calc_gradients, CentralValue)):
            if not sums:
                return super().train_net()
            with replaced(self, train_critic=functools.partial(self._train_critic_unread, [])):
                return super().train_net()

    def _train_critic_unread(self, losses: list[Tensor], batch: dict[str, Any]) -> float:
        """Trains on a minibatch, without reading its loss from the device.

        rl_games adds up the results. So this returns 0, until the last minibatch returns the sum.
        """
        self.train()
        losses.append(self.calc_gradients(batch).detach())
        is_last = len(losses) == self.mini_epoch * len(self.dataset)
        return torch.stack(losses).double().sum().item() if is_last else 0.0

    def calc_gradients(self, batch: dict[str, Any]) -> Any:
        if not self._graphed.serves(self):
            return super().calc_gradients(batch)
        return self._graphed(self, self._graphed_step, batch)

    def _graphed_step(self, batch: dict[str, Any]) -> Any:
        return super().calc_gradients(batch).detach()
