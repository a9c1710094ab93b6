"""Small environments, one for each way of resetting."""

import gymnasium
import numpy as np
import torch
from skrl.envs.wrappers.torch import Wrapper

from fastrnn.skrl import wrap_env

DEVICE = torch.device("cpu")


class Noise(Wrapper):
    """Random observations, rewards and endings. Like Isaac Lab's, it resets within the step."""

    observation_space = gymnasium.spaces.Box(-100, 100, (3,))
    action_space = gymnasium.spaces.Box(-100, 100, (2,))
    state_space = None
    num_envs = 4
    device = DEVICE
    gives_finals = False

    def __init__(self, termination=0.15, truncation=0.15, reuse=False, width=3, **attributes):
        super().__init__(None)
        vars(self).update(attributes)
        self.rates, self.reuse = torch.tensor([termination, truncation]), reuse
        self.generator = torch.Generator().manual_seed(1)
        self.shown, self.rewards = torch.zeros(self.num_envs, width), None

    def reset(self):
        fresh = 5 + 3 * torch.randn(self.shown.shape, generator=self.generator)
        self.shown = self.shown.copy_(fresh) if self.reuse else fresh
        return self.shown, {}

    def step(self, actions):
        self.rewards = torch.randn(self.num_envs, 1, generator=self.generator)
        ended = torch.rand(self.num_envs, 2, generator=self.generator) < self.rates
        infos = {}
        if self.gives_finals:
            self.finals = 5 + 3 * torch.randn(self.shown.shape, generator=self.generator)
            infos["final_obs"] = {"policy": self.finals, "critic": self.finals[:, :2].square()}
        return self.reset()[0], self.rewards, *ended.split(1, dim=1), infos

    def state(self):
        return None if self.state_space is None else self.shown[:, :2].square()

    def render(self):
        pass

    def close(self):
        pass


class Corridor(gymnasium.Env):
    """Shows its row, episode and step. Episodes end by termination, truncation, then both."""

    observation_space, action_space = Noise.observation_space, Noise.action_space
    device = DEVICE

    def __init__(self, row=0):
        self.row, self.episode = row, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 2 + self.row
        flags = ended and self.episode % 3 != 1, ended and self.episode % 3 != 0
        return self.observe(), self.steps + 0.1 * self.episode, *flags, {}

    def observe(self):
        return np.array([self.row, self.episode, self.steps], np.float32)


def corridors(kind=gymnasium.vector.SyncVectorEnv, **options):
    vector = kind([lambda row=row: Corridor(row) for row in range(3)], **options)
    vector.device = DEVICE
    return vector


WAYS_TO_RESET = {
    "within the step": Noise,
    "with final_obs": lambda: Noise(0.3, 0.3, gives_finals=True),
    "by the trainer": lambda: wrap_env(Corridor(), verbose=False),
    "on the next step": lambda: wrap_env(corridors(), verbose=False),
}


class Logged:
    """Keeps a copy of all that passes between an environment and its agent."""

    def __init__(self, env):
        self.env, self.log = env, []

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        observations, infos = self.env.reset()
        self.last = observations.clone()
        return observations, infos

    def step(self, actions):
        result = self.env.step(actions)
        names = "observations", "actions", "rewards", "terminated", "truncated"
        values = self.last, actions, *result[1:4]
        self.log.append({n: value.detach().clone() for n, value in zip(names, values, strict=True)})
        # What an episode that ends here shows last. A corridor is one step further on.
        finals = self.env.finals if getattr(self.env, "gives_finals", False) else None
        if finals is None and self.last.shape[1] == 3 and not isinstance(self.env, Noise):
            finals = self.last + torch.tensor([0, 0, 1])
        self.log[-1]["finals"] = finals
        self.last = result[0].clone()
        return result

    def logged(self, name):
        """`[steps, environments, ...]`."""
        return torch.stack([step[name] for step in self.log])

    def find(self, observations):
        """Where each lies among the logged ones, flattened."""
        distance, position = torch.cdist(
            observations, self.logged("observations").flatten(0, 1), p=1
        ).min(1)
        assert not distance.any()
        return position
