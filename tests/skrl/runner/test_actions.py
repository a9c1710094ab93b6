"""For any Box, agents explore each action's own range, or refuse before training."""

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from fastrnn._cli import RECIPES
from fastrnn.skrl import Runner, export_policy, wrap_env
from tests.skrl import lab
from tests.skrl.versions import act, evaluating

ROWS, STEPS = 32, 8
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Recorder(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space, sent):
        self.action_space, self.sent = space, sent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.sent.append(np.array(action))
        return self.reset()[0], self.np_random.random(), False, False, {}


def recipe(name, space, limit=None, **agent):
    """A Runner of a shipped recipe that updates once or twice, and the actions that it sends."""
    cfg, sent = lab.quiet(yaml.safe_load((RECIPES / f"{name}.yaml").read_text()), STEPS), []
    on_policy = {"rollouts": STEPS, "learning_epochs": 1, "mini_batches": 1}
    off_policy = {"learning_starts": STEPS - 2, "random_timesteps": 1, "batch_size": 2}
    cfg["agent"] |= {"sequence_length": 2} | (on_policy if name == "ppo" else off_policy) | agent
    cfg["memory"]["memory_size"], cfg["seed"] = STEPS, 0
    cfg["models"]["policy"] |= {"action_limit": limit} if limit else {}
    env = gymnasium.vector.SyncVectorEnv([lambda: Recorder(space, sent)] * ROWS)
    return Runner(wrap_env(env, verbose=False), cfg), sent


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


@st.composite
def boxes(draw):
    shape = draw(st.sampled_from([(), (1,), (3,), (2, 2), (1, 2, 1)]))
    dtype = draw(st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1"]))
    if dtype[0] == "f":
        starts, widths = [-100, -0.1, 0, 5, 1000], [0.1, 1, 200, np.inf]
    else:
        starts, widths = [0, 5] if dtype == "u1" else [-100, -1, 0, 5], [0, 1, 2, 100]
    each = st.tuples(st.sampled_from(starts), st.sampled_from(widths), st.booleans())
    size, bounds = int(np.prod(shape)), []
    for start, width, downwards in draw(st.lists(each, min_size=size, max_size=size)):
        bounds.append((-np.inf, start) if downwards and width == np.inf else (start, start + width))
    return box(*np.transpose(bounds).reshape(2, *shape), dtype)


@given(st.sampled_from(["ppo", "sac", "td3", "ddpg"]), boxes())
@example("ppo", box([100], [200]))
@example("ppo", box([-100, -np.inf], [100, np.inf]))
@example("td3", box([-0.05, -100], [0.05, 100]))
@example("td3", box([[-0.1] * 2] * 2, [[0.1] * 2] * 2, np.float64))
@example("td3", box([-1], [1], np.int64))
@example("sac", box([-1], [1], np.int64))
@example("ddpg", box([0, 0], [1, 1], bool))
def test_a_recipe_explores_any_box_and_its_export_agrees(tmp_path, name, space):
    limit = None if name == "ppo" or space.is_bounded() else 2000
    runner, sent = recipe(name, space, limit)
    runner.run()
    assert all(weight.isfinite().all() for weight in runner.agent.policy.parameters())
    assert all(space.contains(action) and np.isfinite(action).all() for action in sent)

    drawn = np.array(sent[ROWS:], np.float64).reshape(-1, space.low.size)  # past the random step
    for column, low, high in zip(drawn.T, space.low.flat, space.high.flat, strict=True):
        low, high = float(low), float(high)
        if np.isinf(high - low):
            assert column.std() > 0.5
        elif high > low:
            share = (column - low) / (high - low)
            assert share.min() < 0.3 < 0.7 < share.max()
            assert space.dtype not in ("f4", "f8") or np.isin(share.round(3), (0, 1)).mean() < 0.4

    export_policy(runner.agent, tmp_path / "policy.pt")
    observations = 3 * torch.randn(ROWS, 2)
    sizes = runner.agent.policy.get_specification()["rnn"]["sizes"]
    found, *_ = torch.jit.load(tmp_path / "policy.pt")(observations, *map(torch.zeros, sizes))
    expected = act(evaluating(runner.agent), observations)[1]["mean_actions"]
    torch.testing.assert_close(found.float(), expected, rtol=1e-5, atol=1e-3)
    assert found.is_floating_point() == (space.dtype.kind == "f")
    assert all(space.contains(x.reshape(space.shape)) for x in found.numpy().astype(space.dtype))


@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_a_recipe_acts_and_learns_alike_in_any_units(name):
    results = []
    for space in (box([-2, -2], [2, 2]), box([-1 / 16, 64], [1 / 16, 192])):
        runner, sent = recipe(name, space)
        runner.run()
        shares = (np.array(sent) - space.low) / (space.high - space.low)
        losses = runner.agent.tracking_data["Loss / Policy loss"]
        results.append([*shares.flat, *losses])
    assert results[0] == pytest.approx(results[1], abs=1e-3)


def test_ppo_stores_what_it_drew_and_sends_the_nearest_action():
    runner, sent = recipe("ppo", box([0], [2], np.int64))
    runner.run()
    stored = runner.agent.memory.tensors["actions"].flatten()
    assert stored.min() < -0.5
    assert stored.round().clamp(0, 2).tolist() == np.ravel(sent).tolist()


@pytest.mark.parametrize(
    ("name", "space", "limit", "message"),
    [
        ("sac", box([-np.inf], [np.inf]), None, r"action_limit: .*Box\(-inf, inf"),
        ("td3", box([5], [np.inf]), None, r"action_limit: .*Box\(5.0, inf"),
        ("td3", box([5], [np.inf]), 1, r"action_limit beyond .*Box\(5.0, inf"),
        ("ppo", box([-3e38], [3e38]), None, "float32 can explore"),
        ("ppo", box([1e9], [1e9 + 1], np.float64), None, "float32 can explore"),
        ("sac", box([2**40], [2**40 + 5], np.int64), None, "float32 can explore"),
        ("ppo", box([], []), None, "float32 can explore"),
    ],
)
def test_a_recipe_refuses_what_it_cannot_explore(name, space, limit, message):
    with pytest.raises(ValueError, match=message):
        recipe(name, space, limit)


@pytest.mark.parametrize(
    ("cfg", "space", "message"),
    [
        (lab.ppo, box([100], [200]), "starts within the actions.*scale_actions"),
        (lab.ppo, box([-1], [1], np.int64), "floating dtype.*scale_actions"),
        (lab.sac, box([-1], [1], np.int64), "floating dtype.*scale_actions"),
        (lab.td3, box([-0.05, -100], [0.05, 100]), "narrow one at its bounds.*relative_noise"),
    ],
)
def test_a_configuration_that_would_not_explore_is_refused_before_a_step(cfg, space, message):
    env = lab.lab(actions=space)
    with pytest.raises(ValueError, match=message):
        Runner(env, cfg()).run()
    assert not env.age.any()


@pytest.mark.parametrize("kind", ["GaussianMixin", "MultivariateGaussianMixin"])
def test_a_policy_that_clips_takes_a_box_with_one_bound(kind, tmp_path):
    """The command sets `clip_actions` in every run that it evaluates, exports or resumes."""
    cfg, env = lab.ppo(value=lab.network("[4]"), policy=kind), lab.lab(actions=box([5], [np.inf]))
    cfg["models"]["scale_actions"] = cfg["models"]["policy"]["clip_actions"] = True
    export_policy(agent := Runner(env, cfg).agent, tmp_path / "policy.pt")
    states = map(torch.zeros, agent.policy.get_specification()["rnn"]["sizes"])
    assert torch.jit.load(tmp_path / "policy.pt")(env.reset()[0].cpu(), *states)[0].min() >= 5


@pytest.mark.parametrize("trained_with", [False, True])
def test_a_checkpoint_loads_only_under_its_own_scale_actions(trained_with, tmp_path):
    def agent(scale_actions):
        cfg = lab.ppo()
        cfg["models"]["scale_actions"] = scale_actions
        return Runner(lab.lab(actions=box([-5], [5])), cfg).agent

    agent(trained_with).save(path := tmp_path / "agent.pt")
    agent(trained_with).load(path)
    with pytest.raises(ValueError, match=f"set models.scale_actions to {trained_with}"):
        agent(not trained_with).load(path)


def test_a_limit_that_nobody_chose_is_told(caplog):
    Runner(lab.lab(), lab.sac())
    assert "unless it has an action_limit" in caplog.text


def test_a_policy_that_moves_its_own_output_into_the_range_trains():
    cfg = lab.ppo(value=lab.network("[4]"))
    cfg["models"]["policy"]["output"] = "150 + ACTIONS"
    assert lab.trains_every_weight(Runner(lab.lab(actions=box([100], [200])), cfg))


def test_relative_noise_is_in_half_ranges_of_each_action():
    def first_actions(mean):
        cfg = lab.td3(2, relative_noise=True, exploration_noise_kwargs={"mean": mean, "std": 0})
        runner = Runner(lab.lab(actions=box([-0.05, 100], [0.05, 300])), cfg)
        runner.run()
        return runner.agent.memory.tensors["actions"][0]

    added = first_actions(0.125) - first_actions(0)
    torch.testing.assert_close(added, torch.tensor([0.05 / 8, 100 / 8]).expand(4, 2))


@pytest.mark.parametrize("rows", [None, 2])
def test_the_seed_reaches_the_environment(rows):
    def first_observations(seed):
        env = gymnasium.make_vec("Pendulum-v1", rows) if rows else gymnasium.make("Pendulum-v1")
        env = wrap_env(env, verbose=False, previous_action=True)
        Runner(env, lab.ppo() | {"seed": seed})
        return env.reset()[0]

    first, other, again = map(first_observations, (5, 9, 5))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
