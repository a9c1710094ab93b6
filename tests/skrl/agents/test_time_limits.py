"""What a return goes on with when a time limit ends its episode."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from skrl.envs.wrappers import torch as stock

from benchmarks.training.counting import counted
from fastrnn.skrl import SAC_RNN, wrap_env
from fastrnn.skrl._environments import report_episode_ends
from tests.skrl.environments import DEVICE, WAYS_TO_RESET, Corridor, Logged, Noise, corridors
from tests.skrl.sample_models import ByHand, Certain, actors, critics, policy, shared, value
from tests.skrl.setups import ddpg, ppo, sac, scaler, td3, train_and_expect_change, trainer
from tests.skrl.versions import OBSERVATIONS, V1, needs_v2, ours_and_stock

DISCOUNT, ALPHA = 0.9, 0.3
FROZEN = {"learning_rate": 0.0, "discount_factor": DISCOUNT}
EACH_AGENT = pytest.mark.parametrize("make", [ppo, sac, td3, ddpg])


def frozen(make, env, keywords, cell="gru", kind=SAC_RNN, **options):
    """An off-policy agent that learns and draws nothing."""
    options |= {"base": ByHand} if cell == "by hand" else {"cell": cell}
    models = critics(env, ["critic"] if make is ddpg else ["critic_1", "critic_2"], **options)
    cfg = FROZEN | {"batch_size": 16, "keywords": keywords}
    if make is not sac:
        return make(env, models | actors(env, **options), noisy=False, **cfg)
    models["policy"] = Certain(env, 2, **options)
    return sac(env, models, kind, learn_entropy=False, initial_entropy_value=ALPHA, **cfg)


def successor_values(agent, features):
    actions = agent.policy.head(features(agent.policy))
    own = [model for role, model in agent.models.items() if role.startswith("critic")]
    least = torch.stack([c.head(torch.cat([features(c), actions], -1)) for c in own]).amin(0)
    entropy = agent.policy.log_prob(actions) if isinstance(agent.policy, Certain) else 0
    return (least - ALPHA * entropy).detach()


def trained_targets(env, agent, timesteps):
    """The position in the log of each step that a critic was trained on, and its target."""
    critic, found = agent.models.get("critic") or agent.critic_1, []
    runner = trainer(env, agent, timesteps)
    slope = 1 if isinstance(agent.policy, Certain) else 2  # SAC halves its squares

    def watch(head, inputs, q):
        given, _ = critic.calls[-1]
        if q.requires_grad and not given["taken_actions"].requires_grad:
            q.register_hook(lambda grad: pieces.append((given[OBSERVATIONS], q.detach(), grad)))

    def gather(*_):
        """The loss is a mean square, so its gradient gives the targets away."""
        observations, q, grad = map(torch.cat, zip(*pieces, strict=True))
        used = grad[:, 0] != 0
        found.append((env.find(observations[used]), (q - used.sum() * grad / slope)[used]))
        pieces.clear()

    pieces = []
    agent.critic_optimizer.register_step_pre_hook(gather)
    with critic.head.register_forward_hook(watch):
        runner.train()
    return found


def assert_targets(env, agent, bootstrap, timesteps=20):
    positions, targets = map(torch.cat, zip(*trained_targets(env, agent, timesteps), strict=True))
    following = successor_values(agent, lambda model: model.living_through(env)).roll(-1, 0)
    at_limit = successor_values(agent, lambda model: model.at_the_ends(env)) * bootstrap
    rewards, terminated, truncated = map(env.logged, ("rewards", "terminated", "truncated"))
    later = torch.where(truncated, at_limit, following) * ~terminated
    expected = (rewards + DISCOUNT * later).flatten(0, 1)[positions]
    known = positions < (timesteps - 1) * env.num_envs
    assert (truncated & ~terminated).flatten()[positions].any()
    torch.testing.assert_close(targets[known], expected[known], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", WAYS_TO_RESET)
@pytest.mark.parametrize("bootstrap", [False, True, None])
def test_targets_follow_the_rules(way, bootstrap):
    env = Logged(WAYS_TO_RESET[way]())
    agent = frozen(sac, env, {} if bootstrap is None else {"time_limit_bootstrap": bootstrap})
    by_default = not V1 or way != "within the step"
    assert_targets(env, agent, by_default if bootstrap is None else bootstrap)


@ours_and_stock("sac")
def test_a_lost_observation_is_bootstrapped_from_its_own_episode(kind):
    env, keywords = Logged(Noise()), {"time_limit_bootstrap": True} if kind is SAC_RNN else {}
    assert_targets(env, frozen(sac, env, keywords, None, kind), True)


@pytest.mark.parametrize(
    ("make", "cell", "length", "burn_in", "truncation"),
    [
        (sac, "lstm", 4, 3, 0.5),
        (sac, "lstm", 1, 0, 0.5),
        (td3, "lstm", 4, 0, 1),
        (td3, "by hand", 4, 4, 0.5),
        (ddpg, "gru", 5, 0, 0.2),
        (ddpg, "by hand", 2, 0, 0.5),
    ],
)
def test_every_off_policy_target_uses_the_final_observation(
    make, cell, length, burn_in, truncation
):
    env = Logged(Noise(0.1, truncation, gives_finals=True))
    agent = frozen(make, env, {"burn_in": burn_in}, cell, length=length)
    assert_targets(env, agent, True, timesteps=45)  # the ring wraps


def test_no_step_is_left_out_where_every_step_is_truncated():
    env = Logged(Noise(0, 1, gives_finals=True))
    positions, _ = trained_targets(env, frozen(ddpg, env, {}, length=8), 14)[-1]
    assert len(positions) == 16 * 8


def test_a_demonstration_never_takes_an_overwritten_steps_final_observation():
    env = Logged(Noise(0, 1, gives_finals=True))
    agent = frozen(ddpg, env, {"time_limit_bootstrap": True})
    trainer(env, agent, 32).train()
    runner, sevens, yes = trainer(env, agent, 1), torch.full((4, 3), 7.0), torch.ones(4, 1).bool()
    for _ in range(31):
        step = {"actions": sevens[:, :2], "rewards": sevens[:, :1], "terminated": ~yes}
        agent.memory.add_samples(**{OBSERVATIONS: sevens}, truncated=yes, **step)
    runner.train()
    agent.target_critic.calls.clear()
    agent.post_interaction(timestep=9, timesteps=9)
    assert agent.target_critic.calls
    assert all((inputs[OBSERVATIONS] == 7).all() for inputs, _ in agent.target_critic.calls)


@pytest.mark.parametrize(
    "models",
    [
        lambda env: {"policy": policy(env), "value": value(env)},
        lambda env: {"policy": policy(env, ByHand), "value": value(env, ByHand)},
        shared,
    ],
    ids=["mixin", "by hand", "shared"],
)
def test_ppo_values_the_final_observation_from_the_state_before_the_reset(models):
    env = Logged(Noise(0.1, 0.4, gives_finals=True))
    agent = ppo(env, models(env), time_limit_bootstrap=True, **FROZEN)
    trainer(env, agent, 8).train()
    at_limit = agent.value.head(agent.value.at_the_ends(env))[..., -1:].detach()
    limits = env.logged("truncated") & ~env.logged("terminated")
    expected = env.logged("rewards") + DISCOUNT * at_limit
    torch.testing.assert_close(agent.memory.tensors["returns"][limits], expected[limits])


def test_a_runners_environment_resets_no_state_before_the_final_observation_is_valued():
    env = Logged(Noise(0, 0.4, gives_finals=True))
    agent = ppo(env, time_limit_bootstrap=True, **FROZEN)
    report_episode_ends(env, agent)
    trainer(env, agent, 8).train()
    expected = agent.value.head(agent.value.at_the_ends(env)).detach()
    limits = env.logged("truncated")
    torch.testing.assert_close(agent.memory.tensors["final_values"][limits], expected[limits])


@EACH_AGENT
def test_nothing_is_read_from_the_device(make):
    env = Noise(gives_finals=True)
    agent = make(env, **{"time_limit_bootstrap": True} if make is ppo else {})
    runner = trainer(env, agent, 10)
    with counted() as counts:
        runner.train()
    assert not counts.reads


@needs_v2
@pytest.mark.parametrize("make", [ppo, sac])
def test_privileged_states_are_final_too(make):
    env = Noise(0, 0.5, gives_finals=True, state_space=spaces.Box(0, 1e4, (2,)))
    env, options = Logged(env), {"privileged": True}
    others = {"value": value(env, **options)} if make is ppo else critics(env, **options)
    cfg = {"time_limit_bootstrap": True} if make is ppo else {}
    trainer(env, make(env, {"policy": policy(env)} | others, **cfg), 10).train()
    calls = others["value" if make is ppo else "target_critic_1"].calls
    seen, states = (torch.cat([c[name] for c, _ in calls]) for name in (OBSERVATIONS, "states"))
    assert torch.isin(seen, env.logged("finals")).any()
    torch.testing.assert_close(states, seen[:, :2].square())


@pytest.mark.parametrize("make", [ppo, sac])
def test_a_final_observation_of_nan_counts_as_lost(make):
    class Broken(Noise):
        def step(self, actions):
            return *super().step(actions)[:4], {"final_obs": torch.full((4, 3), torch.nan)}

    env, cfg = Broken(), {"time_limit_bootstrap": True} if make is ppo else {}
    train_and_expect_change(env, make(env, **cfg, **scaler("observation", 3)), 10)


class Parts(gymnasium.Env):
    """Shows its step in every part of its space. The second step is truncated."""

    action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, space, observe):
        self.observation_space, self.observe = space, observe

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(0), {}

    def step(self, action):
        self.steps += 1
        return self.observe(self.steps), 10.0 * self.steps, False, self.steps == 2, {}


BOX = spaces.Box(0, 9, (1,))
FINALS = {  # with the previous action, 5, and the previous reward, 20
    "box": (BOX, lambda n: np.float32([n]), [2, 5, 20]),
    "discrete": (spaces.Discrete(3), int, [0, 0, 1, 5, 20]),
    "tuple": (
        spaces.Tuple([BOX, spaces.Discrete(4)]),
        lambda n: (np.float32([n]), n + 1),
        [2, 3, 5, 20],
    ),
    "dict": (
        spaces.Dict(z=BOX, policy=BOX),
        lambda n: {"z": np.float32([n]), "policy": np.float32([n + 1])},
        [3, 5, 20, 2],
    ),
}


@pytest.mark.parametrize("name", FINALS)
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, "list", None])
def test_a_final_observation_has_the_previous_action_and_reward(name, mode):
    space, observe, expected = FINALS[name]
    env = Parts(space, observe)
    if mode:
        resets = AutoresetMode.SAME_STEP if mode == "list" else mode
        env = SyncVectorEnv([lambda: Parts(space, observe)] * 2, copy=False, autoreset_mode=resets)
    env.device = DEVICE
    env = DictInfoToList(env) if mode == "list" else env
    env = wrap_env(env, verbose=False, previous_action=True, previous_reward=True)
    step, width = env.step, len(expected)
    env.step = lambda actions: step(torch.full_like(actions, 5))
    sized = Noise(
        observation_space=spaces.Box(-99, 99, (width,)),
        action_space=Parts.action_space,
        num_envs=env.num_envs,
    )
    agent = ppo(sized, time_limit_bootstrap=True)
    trainer(env, agent, 2).train()
    assert agent.value.calls[-1][0][OBSERVATIONS].tolist() == [expected] * env.num_envs


def test_episodes_that_only_terminate_cost_no_further_call():
    env = wrap_env(corridors(), verbose=False)
    agent = ppo(env, time_limit_bootstrap=True)
    trainer(env, agent, 3).train()  # the first episodes of two corridors terminate
    assert len(agent.value.calls) == 3


def test_each_of_a_trainers_agents_finds_its_own_rows():
    env = Logged(Noise(0, 1, gives_finals=True))
    agents = [ppo(Noise(num_envs=2), time_limit_bootstrap=True) for _ in range(2)]
    trainer(env, agents, 1).train()
    seen = torch.cat([agent.value.calls[-1][0][OBSERVATIONS] for agent in agents])
    assert seen.equal(env.logged("finals")[0])


def test_skrls_own_wrapper_of_a_lone_environment_is_served():
    env = Logged(stock.wrap_env(Corridor(), verbose=False))
    assert_targets(env, frozen(ddpg, env, {}), True)


def test_infos_may_be_a_list():
    vector = DictInfoToList(corridors(autoreset_mode=AutoresetMode.SAME_STEP))
    env = Logged(stock.wrap_env(vector, verbose=False))
    assert_targets(env, frozen(ddpg, env, {}), True)


@EACH_AGENT
@pytest.mark.parametrize("wrapper", [lambda env: env, DictInfoToList])
def test_a_vector_environment_that_resets_a_step_late_is_refused(make, wrapper):
    env = stock.wrap_env(wrapper(corridors()), verbose=False)
    agent = make(env)
    with pytest.raises(ValueError, match=r"resets on the next one.*fastrnn.skrl.wrap_env"):
        trainer(env, agent, 8).train()
    assert not len(agent.memory)
