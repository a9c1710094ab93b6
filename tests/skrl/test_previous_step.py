import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from skrl.envs.wrappers import torch as stock
from skrl.utils.spaces.torch import (
    compute_space_size,
    flatten_tensorized_space,
    tensorize_space,
    unflatten_tensorized_space,
)

from fastrnn.skrl import wrap_env
from tests.skrl import lab
from tests.skrl.environments import Corridor, Noise, corridors

BOTH = {"verbose": False, "previous_action": True, "previous_reward": True}
BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2, 3))
SPACES = [
    BOX,
    IMAGE,
    spaces.Box(-1, 1, (3,), np.float64),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([2, 3], start=[1, 0]),
    spaces.Tuple([spaces.Discrete(3), BOX]),
    spaces.Dict(velocity=BOX, gear=spaces.Discrete(3), camera=IMAGE),
]


class Echo(gymnasium.Env):
    """Remembers what it showed and was given."""

    device = "cpu"

    def __init__(self, observations=BOX, actions=BOX):
        self.observation_space, self.action_space = observations, actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.given = action
        return self.reset()[0], 0.5, False, False, {}


def flat(space, value):
    return flatten_tensorized_space(tensorize_space(space, value, device="cpu"))


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_an_action_is_appended_as_gymnasium_flattens_it(space):
    env = wrap_env(inner := Echo(actions=space), **BOTH)
    assert not env.reset()[0][0, 2:].any()
    in_order = spaces.Dict(dict(sorted(space.items()))) if isinstance(space, spaces.Dict) else space
    space.seed(0)
    for _ in range(4):
        action = space.sample()
        observations, *_ = env.step(flat(space, action))
        expected = [*inner.shown, *spaces.flatten(in_order, action), 0.5]
        np.testing.assert_allclose(observations[0], expected, rtol=1e-6)
        assert env.observation_space.contains(observations[0].numpy())


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_the_new_space_describes_the_new_observations(space):
    env = wrap_env(inner := Echo(observations=space), **BOTH)
    env.reset()
    observations, *_ = env.step(action := torch.tensor([[0.25, -0.75]]))
    assert observations.shape == (1, compute_space_size(env.observation_space, occupied_size=True))
    parts = unflatten_tensorized_space(env.observation_space, observations)
    expected = flat(space, inner.shown)
    if isinstance(parts, dict):
        added = parts.pop("previous_action"), parts.pop("previous_reward")
        assert parts.get("camera", parts.get("observation")).shape == (1, 2, 3)
    elif isinstance(parts, list):
        parts, added = parts[:-2], parts[-2:]
    else:
        parts, *added = parts.split([parts.shape[1] - 3, 2, 1], dim=1)
        expected = torch.tensor(spaces.flatten(space, inner.shown))[None]
    assert flatten_tensorized_space(parts).equal(expected.float())
    assert added[0].equal(action)
    assert added[1].item() == 0.5


@pytest.mark.parametrize(("action", "reward"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: wrap_env(corridors(), **options),
        lambda **options: wrap_env(stock.wrap_env(corridors(), verbose=False), **options),
        lambda **options: wrap_env(lab.Recall(3, actions=BOX), "isaaclab", **options),
        lambda **options: wrap_env(lab.lab(3, actions=BOX), **options),
    ],
    ids=["gymnasium", "gymnasium-wrapped", "isaaclab", "isaaclab-wrapped"],
)
def test_an_episodes_first_step_shows_zeros_and_a_later_reset_changes_nothing(make, action, reward):
    plain, env = (
        make(verbose=False, previous_action=action and on, previous_reward=reward and on)
        for on in (False, True)
    )
    assert env.reset()[0].equal(
        torch.cat([plain.reset()[0], torch.zeros(3, 2 * action + reward)], 1)
    )
    ends = 0
    for _ in range(12):
        actions = torch.randn(3, 2)
        shown, rewards, terminated, truncated, _ = plain.step(actions)
        done = terminated | truncated
        added = [part * ~done for part, on in ((actions, action), (rewards, reward)) if on]
        expected = torch.cat([shown, *added], dim=1)
        assert env.step(actions)[0].equal(expected)
        assert env.reset()[0].equal(expected)  # as a second trainer calls it
        ends += done.sum()
    assert ends >= 6


def test_a_lone_environment_shows_them_on_its_last_step_and_not_after_the_reset():
    env = wrap_env(Corridor(), **BOTH)
    env.reset()
    env.step(torch.ones(1, 2))
    observations, _, terminated, *_ = env.step(torch.ones(1, 2))
    assert terminated
    assert observations.tolist() == [[0, 0, 2, 1, 1, 2]]
    assert env.reset()[0].tolist() == [[0, 1, 0, 0, 0, 0]]


def test_it_keeps_the_action_as_given_and_no_nan_crosses_into_the_next_episode():
    class Careless(Noise):
        def step(self, actions):
            actions.zero_()
            observations, rewards, *_ = super().step(actions)
            done = torch.tensor([[True], [False], [False], [False]])
            return observations, rewards.masked_fill(done, torch.nan), done, done, {}

    observations, *_ = wrap_env(Careless(), **BOTH).step(torch.ones(4, 2, requires_grad=True) + 1)
    assert observations[:, 3:5].tolist() == [[0, 0]] + [[2, 2]] * 3
    assert observations[0, 5] == 0
    assert not observations.requires_grad


def test_it_stays_on_the_device_and_reads_nothing_back():
    """A meta tensor has no values to read."""

    class Meta(Noise):
        action_space, device = spaces.MultiDiscrete([2, 3]), torch.device("meta")

        def step(self, actions):
            return *(x.to("meta") for x in super().step(actions)[:4]), {}

    observations, *_ = wrap_env(Meta(), **BOTH).step(torch.zeros(4, 2, device="meta").long())
    assert (observations.is_meta, observations.shape) == (True, (4, 9))


def test_the_privileged_state_passes_through():
    inner = lab.lab(privileged=True)
    env = wrap_env(inner, **BOTH)
    assert (env.state_space, env.action_space) == (inner.state_space, inner.action_space)


def test_a_key_that_is_taken_is_refused():
    with pytest.raises(ValueError, match="leave out previous_action=True"):
        wrap_env(Echo(spaces.Dict(previous_action=BOX)), **BOTH)
