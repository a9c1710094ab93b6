"""rsl_rl's runners, configured as Isaac Lab configures them for each version."""

import importlib.metadata
import math
from typing import Any
from unittest import mock

import rsl_rl.runners
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Normal

import fastrnn.rsl_rl
from benchmarks.frameworks.setups import Session, Sizes, Task, Weights, parameters

MAJOR = int(importlib.metadata.version("rsl-rl-lib").split(".")[0])


class Environment:
    def __init__(self, sizes: Sizes, device: str) -> None:
        self.task, self.device, self.cfg = Task(sizes, device), device, {}
        self.num_envs, self.num_actions = sizes.environments, sizes.actions
        self.unwrapped, self.step_dt = self, 1.0  # for RND

    def get_observations(self) -> Any:
        seen = self.task.observations
        if MAJOR >= 3:
            return TensorDict({"policy": seen}, [self.num_envs])
        return seen, {"observations": {"critic": -seen, "teacher": -seen, "rnd_state": seen}}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Any]]:
        rewards, done = self.task.step(actions)
        seen, extras = (self.get_observations(), {}) if MAJOR >= 3 else self.get_observations()
        return seen, rewards, done.long(), extras | {"time_outs": done & (rewards > -1)}


def configuration(sizes: Sizes, algorithm: str) -> dict[str, Any]:
    is_ppo = algorithm == "PPO"
    roles = ("actor", "critic") if is_ppo else ("student", "teacher")
    settings = {"num_mini_batches": sizes.minibatches, "rnd_cfg": None, "schedule": "adaptive"}
    return (_models if MAJOR >= 4 else _policy)(sizes, roles) | {
        "num_steps_per_env": sizes.steps,
        "save_interval": math.nan,  # never, since 3.3.0 would try even with no folder
        "algorithm": {
            "class_name": algorithm,
            "num_learning_epochs": sizes.epochs,
            **(settings if is_ppo else {"gradient_length": sizes.window}),
        },
    }


def _memory(sizes: Sizes) -> dict[str, Any]:
    return {"rnn_type": sizes.cell, "rnn_hidden_dim": sizes.hidden, "rnn_num_layers": sizes.layers}


def _models(sizes: Sizes, roles: tuple[str, str]) -> dict[str, Any]:
    def model(acts: bool) -> dict[str, Any]:
        gaussian = {"class_name": "GaussianDistribution"} if acts else None
        output = {"distribution_cfg": gaussian} if MAJOR >= 5 else {"stochastic": acts}
        network = {"class_name": "RNNModel", "hidden_dims": sizes.mlp, "obs_normalization": True}
        return network | output | _memory(sizes)

    models = {role: model(acts=role != "critic") for role in roles}
    return models | {"obs_groups": {role: ["policy"] for role in roles}}


def _policy(sizes: Sizes, roles: tuple[str, str]) -> dict[str, Any]:
    policy = {f"{role}_hidden_dims": sizes.mlp for role in roles} | _memory(sizes)
    if "actor" in roles:
        policy |= {"class_name": "ActorCriticRecurrent"}
    else:
        policy |= {"class_name": "StudentTeacherRecurrent", "teacher_recurrent": True}
    if MAJOR < 3:
        return {"policy": policy, "empirical_normalization": True}
    # 3.0.1 gives a recurrent teacher's normaliser the wrong size.
    policy |= {f"{role}_obs_normalization": role != "teacher" for role in roles}
    return {"policy": policy, "obs_groups": {"policy": ["policy"], roles[1]: ["policy"]}}


def runner(env: Environment, cfg: dict[str, Any], ours: bool, log_dir: str | None = None) -> Any:
    """Builds a runner. With no `log_dir` it writes nothing. Its teacher is untrained."""
    runners = fastrnn.rsl_rl if ours else rsl_rl.runners
    distils = "gradient_length" in cfg["algorithm"]
    kind = runners.DistillationRunner if distils and MAJOR >= 3 else runners.OnPolicyRunner
    with mock.patch.object(Normal, "set_default_validate_args", Normal.set_default_validate_args):
        built = kind(env, cfg, device=env.device, log_dir=log_dir)  # 2.3's student overwrites that
    if not log_dir and MAJOR >= 4:
        built.alg.teacher_loaded = True
    elif not log_dir:
        built.alg.policy.loaded_teacher, built.disable_logs, built.logger_type = True, True, None
    return built


def weights(built: Any) -> Weights:
    roles = "actor", "critic", "student", "policy", "rnd"
    models = {role: getattr(built.alg, role, None) for role in roles}
    return parameters(**{role: model for role, model in models.items() if model is not None})


def session(
    sizes: Sizes, ours: bool, device: str, folder: str, algorithm: str = "PPO", **settings: Any
) -> Session:
    cfg = configuration(sizes, algorithm)
    cfg["algorithm"] |= settings
    built = runner(Environment(sizes, device), cfg, ours)
    alg, env = built.alg, built.env

    def observations() -> list[Any]:
        """The arguments of `act`, of which the last is the critic's."""
        seen = env.get_observations()
        return [seen] if MAJOR >= 3 else [seen[0], seen[1]["observations"]["critic"]]

    @torch.inference_mode()
    def collect() -> None:
        for _ in range(sizes.steps):
            results = env.step(alg.act(*observations()))
            alg.process_env_step(*results if MAJOR >= 3 else results[1:])
        if algorithm == "PPO":
            alg.compute_returns(observations()[-1])

    return Session(collect, alg.update, lambda: weights(built))
