"""rsl_rl's runners, configured as Isaac Lab configures them."""

from typing import Any

import torch
from rsl_rl.runners import DistillationRunner, OnPolicyRunner
from tensordict import TensorDict
from torch import Tensor

from benchmarks.frameworks.setups import Session, Sizes, Task, Weights, parameters


class Environment:
    def __init__(self, sizes: Sizes, device: str) -> None:
        self.task, self.device, self.cfg = Task(sizes, device), device, {}
        self.num_envs, self.num_actions = sizes.environments, sizes.actions
        self.unwrapped, self.step_dt = self, 1.0  # for RND

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self.task.observations}, [self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Tensor]]:
        rewards, done = self.task.step(actions)
        return self.get_observations(), rewards, done.long(), {"time_outs": done & (rewards > -1)}


def configuration(sizes: Sizes, algorithm: str, ours: bool) -> dict[str, Any]:
    def model(acts: bool) -> dict[str, Any]:
        return {
            "class_name": "RNNModel",
            "hidden_dims": sizes.mlp,
            "obs_normalization": True,
            "distribution_cfg": {"class_name": "GaussianDistribution"} if acts else None,
            "rnn_type": sizes.cell,
            "rnn_hidden_dim": sizes.hidden,
            "rnn_num_layers": sizes.layers,
        }

    if algorithm == "PPO":
        models = {"actor": model(True), "critic": model(False)}
        settings = {"num_mini_batches": sizes.minibatches}
    else:
        models = {"student": model(True), "teacher": model(True)}
        settings = {"gradient_length": sizes.window}
    return models | {
        "num_steps_per_env": sizes.steps,
        "save_interval": 100,
        "obs_groups": {role: ["policy"] for role in models},
        "algorithm": {
            "class_name": f"fastrnn.rsl_rl:{algorithm}" if ours else algorithm,
            "num_learning_epochs": sizes.epochs,
            "rnd_cfg": None,
            **settings,
        },
    }


def runner(sizes: Sizes, cfg: dict[str, Any], device: str = "cpu") -> OnPolicyRunner:
    if "student" not in cfg:
        return OnPolicyRunner(Environment(sizes, device), cfg, device=device)
    built = DistillationRunner(Environment(sizes, device), cfg, device=device)
    built.alg.teacher_loaded = True  # an untrained one teaches as well
    return built


def weights(built: OnPolicyRunner) -> Weights:
    roles = "actor", "critic", "student", "rnd"
    models = {role: getattr(built.alg, role, None) for role in roles}
    return parameters(**{role: model for role, model in models.items() if model is not None})


def session(sizes: Sizes, ours: bool, device: str, folder: str, algorithm: str = "PPO") -> Session:
    built = runner(sizes, configuration(sizes, algorithm, ours), device)
    alg, env = built.alg, built.env

    @torch.inference_mode()
    def collect() -> None:
        for _ in range(sizes.steps):
            alg.process_env_step(*env.step(alg.act(env.get_observations())))
        alg.compute_returns(env.get_observations())

    return Session(collect, alg.update, lambda: weights(built))
