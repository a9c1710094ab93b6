"""The agent's settings that change along a run's budget."""

from typing import Any

from fastrnn.skrl._agents.common.schedules import optimizers
from fastrnn.skrl._compat import api


class Schedule:
    def __init__(self, agent: Any, own: dict[str, Any]) -> None:
        """Records the configuration's rates. Build it before loading a checkpoint."""
        self._cfg = agent.cfg
        self._rates = {
            optimizer: [float(group["lr"]) for group in optimizer.param_groups]
            for optimizer in (optimizers(agent).values() if own["decay_learning_rate"] else ())
        }
        self._first_lambda = api.read_configuration(agent.cfg).get("gae_lambda", 0)
        self._final_lambda = own["final_gae_lambda"]

    def __call__(self, spent: float) -> None:
        """Sets the rates and lambda for the share of the budget that is `spent`."""
        for optimizer, rates in self._rates.items():
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["initial_lr"], group["lr"] = rate, rate * (1 - spent)  # as a scheduler would
        if self._final_lambda is not None:
            # An advantage sums about 1 / (1 - lambda) steps, which grows by a constant factor.
            gap = (1 - self._first_lambda) ** (1 - spent) * (1 - self._final_lambda) ** spent
            api.set_gae_lambda(self._cfg, 1 - gap)
