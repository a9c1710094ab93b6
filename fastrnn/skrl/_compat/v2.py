"""Adapts skrl 2's API."""

from typing import Any

from skrl.agents.torch import Agent
from skrl.models.torch import Model
from torch import Tensor, nn

from fastrnn._rl.graphs.conditions import modules_in
from fastrnn.skrl._compat.hooks import Inputs, Observed, Result, Transition

OBSERVATIONS = "observations"
# For each thing that an environment shows: its space's attribute, and its scaler's name.
OBSERVED = {
    "observations": ("observation_space", "observation_preprocessor"),
    "states": ("state_space", "state_preprocessor"),
}
BOOTSTRAPS_AT_TIME_LIMITS = True  # as its off-policy agents do


def unpack(returned: Any) -> Result:
    """Takes the result and the outputs from what `act` returned."""
    result, outputs = returned
    return result, outputs


def pack(result: Tensor, outputs: Inputs) -> Any:
    """Puts a result and outputs in the form that `act` returns."""
    return result, outputs


def pack_gaussian(mean: Tensor, log_std: Tensor, outputs: Inputs) -> Any:
    """Puts a Gaussian's parts in the form that `compute` returns."""
    return mean, {"log_std": log_std, **outputs}


def play(agent: Any, env: Any, observations: Tensor) -> Result:
    """Calls the agent's `act` as a loop that trains nothing does."""
    return unpack(agent.act(observations, env.state(), timestep=0, timesteps=0))


def scalers(agent: Any) -> dict[str, Any]:
    """Returns the agent's scaler for each thing that an environment shows."""
    return {"observations": agent._observation_preprocessor, "states": agent._state_preprocessor}


def read_configuration(cfg: Any) -> dict[str, Any]:
    clip = getattr(cfg, "value_clip", 0)
    return {"random_timesteps": 0, **vars(cfg), "value_clip": clip if clip > 0 else None}


def set_gae_lambda(cfg: Any, value: float) -> None:
    cfg.gae_lambda = value


def exploration_scale(cfg: Any, timestep: int, timesteps: int) -> float:
    """Returns the factor of the noise that TD3 and DDPG add to their actions."""
    return cfg.exploration_scheduler(timestep, timesteps) if cfg.exploration_scheduler else 1.0


def rename_scalers(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Renames a checkpoint's observation scaler, which skrl 1.4 calls the state's."""
    new, old = "observation_preprocessor", "state_preprocessor"
    if new in wanted and new not in stored:
        return {new if name == old else name: data for name, data in stored.items()}
    return stored


def _observed(observations: Tensor, states: Tensor | None) -> Observed:
    return {"observations": observations} | ({} if states is None else {"states": states})


class Adapter(Agent):
    """Turns skrl's calls into those of `RecurrentAgent`, which are alike for both versions."""

    def init(self, *, trainer_cfg: Any = None) -> None:
        Agent.init(self, trainer_cfg=trainer_cfg)
        self._start()

    def enable_training_mode(self, enabled: bool = True, *, apply_to_models: bool = False) -> None:
        changed = enabled != self.training
        super().enable_training_mode(enabled, apply_to_models=apply_to_models)
        if changed:
            self._switch_mode()

    def enable_models_training_mode(self, enabled: bool = True) -> None:
        """Sets the modules' flags directly: `train()` would cost more than an update's graphs.

        :meta private:
        """
        models = [model for model in self.models.values() if model is not None]
        modules = modules_in(models)
        if all(type(m).enable_training_mode is Model.enable_training_mode for m in models) and all(
            type(m).train is nn.Module.train and "training" in vars(m) for m in modules
        ):
            for module in modules:
                vars(module)["training"] = enabled
        else:
            super().enable_models_training_mode(enabled)

    def pre_interaction(self, *, timestep: int, timesteps: int) -> None:
        self._before_step(timestep)

    def act(
        self, observations: Tensor, states: Tensor | None, *, timestep: int, timesteps: int
    ) -> Any:
        return self._act(_observed(observations, states), timestep, timesteps)

    def record_transition(self, **transition: Any) -> None:
        following = _observed(transition["next_observations"], transition["next_states"])
        self._record(Transition(following, *(transition[name] for name in Transition._fields[1:])))

    def update(self, *, timestep: int, timesteps: int) -> None:
        self._learn()
