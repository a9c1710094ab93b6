"""TD3 and DDPG."""

import copy

import gymnasium
import pytest
import torch
from torch import nn

from tests.oracle import by_episode
from tests.skrl.agents.test_sac import Still, assert_features_are_lived, run
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import ByHand, actors, critics
from tests.skrl.setups import ddpg, noises, td3, train_and_expect_change, trainer, weights
from tests.skrl.versions import V1, stock

CRITICS = {td3: ["critic_1", "critic_2"], ddpg: ["critic"]}
each_agent = pytest.mark.parametrize("make", CRITICS)
NARROW = gymnasium.spaces.Box(-0.4, 0.4, (2,))


class Plain:
    """A float64 copy of a network, from torch's own layers, over whole logged episodes."""

    def __init__(self, model, env):
        rnn = nn.LSTM(3, 8, dtype=torch.float64)
        rnn.load_state_dict(model.rnn.state_dict())
        self.head = copy.deepcopy(model.head).double()
        self.weights = [*self.head.parameters(), *rnn.parameters()]
        done = env.logged("terminated") | env.logged("truncated")
        self.features = by_episode(rnn, env.logged("observations").double(), done=done)[0]

    def __call__(self, steps, *actions):
        return self.head(torch.cat([self.features[steps], *actions], -1))


class FixedNoise:
    def __init__(self, **_):
        pass

    def sample(self, shape):
        return torch.tensor([0.9, -0.1]).expand(shape)


@each_agent
def test_losses_and_gradients_equal_the_papers_in_float64(tmp_path, make):
    """One environment and one window, which starts with the first episode."""
    env = Logged(Noise(0.2, 0, num_envs=1, action_space=NARROW))
    models = actors(env, length=12) | critics(env, CRITICS[make], length=12)
    cfg = {"experiment": {"directory": str(tmp_path), "write_interval": 99}, "polyak": 0.25}
    if make is td3:
        cfg |= {"policy_delay": 1, "smooth_regularization_clip": 0.2}
        cfg |= {"smooth_regularization_noise": FixedNoise() if V1 else FixedNoise}
    agent = make(env, models, learning_starts=12, learning_rate=0.05, discount_factor=0.9, **cfg)
    for role in (role for role in models if role.startswith("target")):
        for weight in models[role].parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    before, found = {role: weights(model) for role, model in models.items()}, {}
    originals = copy.deepcopy(models)
    for name in ("critic", "policy"):
        getattr(agent, f"{name}_optimizer").register_step_pre_hook(
            lambda optimizer, *_, name=name: found.update(
                {name: [p.grad.double() for p in optimizer.param_groups[0]["params"]]}
            )
        )
    trainer(env, agent, 13).train()

    plain = {role: Plain(model, env) for role, model in originals.items()}
    now, later = slice(0, 12), slice(1, 13)
    actions, rewards, ended = (env.logged(n)[now] for n in ("actions", "rewards", "terminated"))
    assert ended.any()
    following = plain["target_policy"](later)
    if make is td3:
        following = (following + torch.tensor([0.2, -0.1])).clamp(-0.4, 0.4)
    values = torch.stack([plain[f"target_{role}"](later, following) for role in CRITICS[make]])
    targets = (rewards + 0.9 * ~ended * values.amin(0)).detach()
    critic_loss = sum((plain[r](now, actions) - targets).square().mean() for r in CRITICS[make])
    updated_critic = Plain(models[CRITICS[make][0]], env)
    policy_loss = -updated_critic(now, plain["policy"](now)).mean()

    for name, loss, roles in (
        ("critic", critic_loss, CRITICS[make]),
        ("policy", policy_loss, ["policy"]),
    ):
        expected = torch.autograd.grad(loss, [w for role in roles for w in plain[role].weights])
        torch.testing.assert_close(found[name], list(expected), rtol=1e-4, atol=1e-6)
        (reported,) = agent.tracking_data[f"Loss / {name.title()} loss"]
        assert reported == pytest.approx(loss.item(), rel=1e-5)
    for role in ("policy", *CRITICS[make]):
        old, new = before[f"target_{role}"], weights(models[role])
        expected = {name: 0.75 * old[name] + 0.25 * new[name] for name in old}
        torch.testing.assert_close(weights(models[f"target_{role}"]), expected)


@each_agent
def test_update_and_its_tags_equal_skrls_where_that_is_right(tmp_path, make):
    cfg = {"learning_starts": 3, "gradient_steps": 6, "learning_rate": 0.02, "grad_norm_clip": 0.5}
    cfg["experiment"] = {"directory": str(tmp_path), "write_interval": 99, "checkpoint_interval": 0}
    results = []
    for kind in ({}, {"kind": stock(make.__name__)}):
        torch.manual_seed(0)
        env = Still()
        models = actors(env, cell=None, length=1) | critics(env, CRITICS[make], cell=None)
        agent = make(env, models, noisy=False, **kind, **cfg)
        run(env, agent, 4)
        tags = {
            tag: sorted(data) for tag, data in agent.tracking_data.items() if "Stats" not in tag
        }
        results.append([tags, {role: weights(model) for role, model in models.items()}])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@each_agent
def test_exploration_is_skrls_and_ends_with_training(make):
    cfg = {"learning_starts": 99, "exploration_scheduler": lambda step, steps: 1 - step / steps}
    taken = []
    for kind in ({"kind": stock(make.__name__)}, {}):
        torch.manual_seed(0)
        env, noise = Logged(Noise(action_space=NARROW)), noises(make.__name__)
        if V1:
            noise["exploration"] |= {"final_scale": 0.5, "timesteps": 4}
        agent = make(env, **kind, **noise, **cfg)
        trainer(env, agent, 6).train()
        taken.append(env.logged("actions"))
    compared = slice(5 if V1 else 6)  # once its noise has ended, 1.4 does not clip
    torch.testing.assert_close(taken[0][compared], taken[1][compared])
    assert taken[1].abs().max() == 0.4

    env = Logged(Noise(action_space=NARROW))
    trainer(env, agent, 6).eval()
    expected = agent.policy.head(agent.policy.living_through(env))
    torch.testing.assert_close(env.logged("actions"), expected)


@each_agent
@pytest.mark.parametrize("options", [{}, {"base": ByHand}, {"base": ByHand, "length": 1}], ids=str)
def test_every_network_sees_what_living_through_the_episode_would(make, options):
    env = Logged(Noise())
    models = actors(env, **options) | critics(env, CRITICS[make], **options)
    agent = make(env, models, memory_size=11, learning_rate=0.0)
    run(env, agent, 26)
    assert_features_are_lived(env, agent)


@each_agent
def test_hand_written_models_train(make):
    env = Noise()
    models = actors(env, base=ByHand) | critics(env, CRITICS[make], base=ByHand)
    train_and_expect_change(env, make(env, models), 12)


def test_a_missing_target_policy_is_named():
    env = Noise()
    agent = td3(env, actors(env) | critics(env) | {"target_policy": None})
    with pytest.raises(ValueError, match=r"found no \['target_policy'\]"):
        trainer(env, agent, 1).train()
