"""An environment with Isaac Lab's interface, configurations for it, and Isaac Lab's play loop."""

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from skrl.envs.wrappers.torch import wrap_env

from tests.processes import ROOT
from tests.skrl.setups import weights
from tests.skrl.versions import V1

EXAMPLES = ROOT / "examples" / "isaac_lab"
LONGEST = 6  # steps in an episode


def unbounded(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


CAMERA = spaces.Dict({"camera": unbounded(20, 20, 3), "joint-velocities": unbounded(2)})


class Recall(gymnasium.Env):
    """Shows a sign at an episode's first step, and then pays for giving it back.

    A step pays 1 at best, and 0 on average without memory. As in Isaac Lab, it resets within the
    step, reuses its buffers, and has no bounds on its actions.
    """

    device = "cpu"

    def __init__(self, num_envs, observations=None, actions=None, privileged=False):
        self.num_envs, self.state_space = num_envs, None
        self.single_observation_space = spaces.Dict(policy=observations or unbounded(3))
        self.single_action_space = actions or unbounded(1)
        if privileged:
            self.single_observation_space["critic"] = unbounded(2)
        self.generator = torch.Generator().manual_seed(0)
        self.sign, self.age, self.rewards = torch.zeros(3, num_envs)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        return self.begin(torch.ones(self.num_envs, dtype=torch.bool)), {}

    @torch.no_grad()
    def step(self, actions):
        answer = actions[:, 0]
        if not isinstance(self.single_action_space, spaces.Box):
            answer = 2 * answer - 1
        self.rewards.copy_(torch.where(self.age > 0, 1 - (answer - self.sign).abs(), 0))
        self.age += 1
        self.terminated.copy_((self.draw() < 0.15) & (self.age > 1))
        self.truncated.copy_(self.age >= LONGEST)
        observations = self.begin(self.terminated | self.truncated)
        return observations, self.rewards, self.terminated, self.truncated, {"log": {}}

    def begin(self, rows):
        self.sign.copy_(torch.where(rows, (self.draw() - 0.5).sign(), self.sign))
        self.age.masked_fill_(rows, 0)
        shown = {"policy": self.show(self.single_observation_space["policy"])}
        if "critic" in self.single_observation_space.keys():  # noqa: SIM118 - a space's `in` differs
            shown["critic"] = torch.stack([self.sign, self.age], dim=1)
        return shown

    def show(self, space):
        """Around 5, so that nothing works without the scaler that it was trained with."""
        if isinstance(space, spaces.Dict):
            return {key: self.show(part) for key, part in space.items()}
        cue = (self.sign * (self.age == 0)).view(-1, *[1] * len(space.shape))
        return 5 + cue + 0.1 * self.draw(*space.shape)

    def draw(self, *shape):
        return torch.rand(self.num_envs, *shape, generator=self.generator)


def lab(num_envs=4, **options):
    return wrap_env(Recall(num_envs, **options), "isaaclab", verbose=False)


def play(runner, env, steps):
    """Isaac Lab's loop. For each step: observations, actions, rewards, and what ended."""
    agent, log = runner.agent, []
    agent.set_running_mode("eval") if V1 else agent.enable_training_mode(
        False, apply_to_models=True
    )
    observations, _ = env.reset()
    for _ in range(steps):
        with torch.inference_mode():
            seen = [observations] if V1 else [observations, env.state()]
            outputs = agent.act(*seen, timestep=0, timesteps=0)
            actions = outputs[-1].get("mean_actions", outputs[0])
            observations, rewards, terminated, truncated, _ = env.step(actions)
        log.append([x.clone() for x in (seen[0], actions, rewards, terminated | truncated)])
    return [torch.stack(column) for column in zip(*log, strict=True)]


def trains_every_weight(runner):
    before = {role: weights(model) for role, model in runner.agent.models.items()}
    runner.run()
    return not any(
        weight.equal(before[role][name]) or weight.isnan().any()
        for role, model in runner.agent.models.items()
        for name, weight in model.named_parameters()
    )


def slow_but(names, *quick):
    """Parameters of a costly test, of which only these run by default."""
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


def network(layers, source="OBSERVATIONS", activations="elu", name="net"):
    layers = yaml.safe_load(layers)
    return [{"name": name, "input": source, "layers": layers, "activations": activations}]


def quiet(cfg, timesteps):
    """As Isaac Lab's scripts change a configuration before they play."""
    cfg["agent"].setdefault("experiment", {}).update(write_interval=0, checkpoint_interval=0)
    off = {"headless": True, "disable_progressbar": True, "close_environment_at_exit": False}
    cfg["trainer"] |= {"timesteps": timesteps, **off}
    return cfg


def example(name, timesteps):
    return quiet(yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text()), timesteps)


def assemble(models, memory_size, agent, timesteps):
    return quiet(
        {
            "seed": 0,
            "models": models,
            "memory": {"class": "RandomMemory", "memory_size": memory_size},
            "agent": agent,
            "trainer": {"class": "SequentialTrainer"},
        },
        timesteps,
    )


def ppo(trunk=None, value=None, policy="GaussianMixin", timesteps=16, **agent):
    """Shared, unless the value has a network of its own."""
    trunk = trunk or network("[8, lstm: 8, 8]")
    models = {
        "separate": value is not None,
        "policy": {"class": policy, "network": trunk, "output": "ACTIONS"},
        "value": {"class": "DeterministicMixin", "network": value or trunk, "output": "ONE"},
    }
    scalers = dict.fromkeys(("state_preprocessor", "value_preprocessor"), "RunningStandardScaler")
    general = {"class": "PPO", "rollouts": 8, "learning_epochs": 2, "lambda": 0.9, **scalers}
    return assemble(models, -1, general | agent, timesteps)


TWINS = "critic_1", "critic_2", "target_critic_1", "target_critic_2"


def off_policy(kind, policies, critics, timesteps, agent):
    head = network("[32]", "concatenate([history, ACTIONS])")
    history = network("[gru: 8]", name="history")
    critic = {"class": "DeterministicMixin", "network": history + head, "output": "ONE"}
    policy = {"class": kind, "network": network("[gru: 8]"), "output": "ACTIONS"}
    models = {"separate": True} | dict.fromkeys(policies, policy) | dict.fromkeys(critics, critic)
    general = {"sequence_length": 4, "batch_size": 32}
    scaler = {"observation_preprocessor": "RunningStandardScaler"}
    return assemble(models, 64, general | scaler | agent, timesteps)


def sac(timesteps=16, **agent):
    agent = {"class": "SAC"} | agent
    return off_policy("SquashedGaussianMixin", ["policy"], TWINS, timesteps, agent)


def td3(timesteps=16, critics=TWINS, **agent):
    noise = {"exploration_noise": "GaussianNoise"}
    agent = {"class": "TD3", **noise, "exploration_noise_kwargs": {"mean": 0, "std": 0.3}} | agent
    policies = "policy", "target_policy"
    return off_policy("SquashedDeterministicMixin", policies, critics, timesteps, agent)


def ddpg(timesteps=16, **agent):
    return td3(timesteps, ("critic", "target_critic"), **{"class": "DDPG"} | agent)
