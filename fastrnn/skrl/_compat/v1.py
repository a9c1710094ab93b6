"""Adapts skrl 1.4.3's API. `v2` says what each name is for."""

from typing import Any

from skrl.agents.torch import Agent
from torch import Tensor

from fastrnn.skrl._compat.hooks import Inputs, Result, Transition

OBSERVATIONS = "states"
OBSERVED = {"states": ("observation_space", "state_preprocessor")}
BOOTSTRAPS_AT_TIME_LIMITS = False


def unpack(returned: Any) -> Result:
    result, log_prob, outputs = returned
    return result, outputs if log_prob is None else {**outputs, "log_prob": log_prob}


def pack(result: Tensor, outputs: Inputs) -> Any:
    return result, outputs.get("log_prob"), outputs


def pack_gaussian(mean: Tensor, log_std: Tensor, outputs: Inputs) -> Any:
    return mean, log_std, outputs


def play(agent: Any, env: Any, observations: Tensor) -> Result:
    return unpack(agent.act(observations, timestep=0, timesteps=0))


def scalers(agent: Any) -> dict[str, Any]:
    return {"states": agent._state_preprocessor}


def read_configuration(cfg: Any) -> dict[str, Any]:
    clip = cfg["value_clip"] if cfg.get("clip_predicted_values") else None
    return {**cfg, "gae_lambda": cfg.get("lambda"), "value_clip": clip}


def set_gae_lambda(cfg: Any, value: float) -> None:
    cfg["lambda"] = value


def exploration_scale(cfg: Any, timestep: int, timesteps: int) -> float:
    noise = cfg["exploration"]
    progress = timestep / (noise["timesteps"] or timesteps)
    first, last = noise["initial_scale"], noise["final_scale"]
    return float(first + progress * (last - first)) if progress <= 1 else 0.0


def rename_scalers(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    stored = dict(stored)
    if "observation_preprocessor" in stored:
        stored["state_preprocessor"] = stored.pop("observation_preprocessor")
    return stored


class Adapter(Agent):
    def init(self, trainer_cfg: Any = None) -> None:
        Agent.init(self, trainer_cfg=trainer_cfg)
        self._start()

    def set_running_mode(self, mode: str) -> None:
        changed = (mode == "train") != self.training
        super().set_running_mode(mode)
        if changed:
            self._switch_mode()

    def pre_interaction(self, timestep: int, timesteps: int) -> None:
        self._before_step(timestep)

    def act(self, states: Tensor, timestep: int, timesteps: int) -> Any:
        return pack(*self._act({"states": states}, timestep, timesteps))

    def record_transition(
        self,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        infos: Any,
        timestep: int,
        timesteps: int,
    ) -> None:
        ended, time = (terminated, truncated), (timestep, timesteps)
        self._record(Transition({"states": next_states}, actions, rewards, *ended, infos, *time))

    def post_interaction(self, timestep: int, timesteps: int) -> None:
        # To evaluate without training, trainers skip one class. That is not enough for a subclass.
        if self.training:
            super().post_interaction(timestep, timesteps)
        else:
            Agent.post_interaction(self, timestep, timesteps)

    def _update(self, timestep: int, timesteps: int) -> None:
        self._learn()
