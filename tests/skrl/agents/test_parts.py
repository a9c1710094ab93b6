"""The parts that an agent holds: its memory with its flags, and its gradient step."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch

import fastrnn
from fastrnn._rl.graphs import Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.step import GraphedStep
from fastrnn.skrl import DDPG_RNN, PPO_RNN, SAC_RNN, TD3_RNN, Runner
from tests.processes import ROOT
from tests.skrl.agents.test_sac import assert_features_are_lived
from tests.skrl.agents.test_time_limits import DISCOUNT, frozen, successor_values, trained_targets
from tests.skrl.environments import DEVICE, Logged, Noise
from tests.skrl.lab import lab
from tests.skrl.setups import ddpg, frozen_ppo, ppo, sac, train_and_expect_change, trainer
from tests.skrl.versions import OBSERVATIONS, V1, interact, training

SECOND = torch.tensor([[False], [True], [False], [False]])


@pytest.mark.parametrize("kind", [PPO_RNN, SAC_RNN, TD3_RNN, DDPG_RNN])
def test_an_agent_has_at_most_four_bases_of_ours(kind):
    assert len([base for base in kind.__mro__[1:] if base.__module__.startswith("fastrnn")]) <= 4


def test_an_eager_act_makes_at_most_75_calls():
    env, calls = lab(4), []
    cfg = Runner.load_cfg_from_yaml(ROOT / "examples" / "isaac_lab" / "ant.yaml")
    cfg["agent"]["experiment"] |= {"write_interval": 0, "checkpoint_interval": 0}
    cfg["trainer"]["close_environment_at_exit"] = False
    agent, home = training(Runner(env, cfg).agent), str(Path(fastrnn.__file__).parent)
    observations = interact(env, agent, range(3))

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(home):
            calls.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        agent.act(observations, *([] if V1 else [None]), timestep=3, timesteps=9)
    finally:
        sys.setprofile(None)
    assert "recur" in calls
    assert len(calls) <= 75, calls


def forgetting_after(step, env, agent):
    """Calls `reset_states` for the second environment between two steps of training."""
    before_step = agent.pre_interaction

    def pre_interaction(timestep, timesteps):
        before_step(timestep=timestep, timesteps=timesteps)
        if timestep == step + 1:
            agent.reset_states(SECOND)

    agent.pre_interaction = pre_interaction


def test_ppo_forgets_where_it_is_told_to_and_its_return_goes_on():
    env = Logged(Noise(0, 0))
    agent = frozen_ppo(env, discount_factor=0.5, gae_lambda=1.0)
    forgetting_after(2, env, agent)
    trainer(env, agent, 8).train()
    assert len(agent.steps) == 2  # every ratio was 1
    stored = agent.memory.tensors
    assert not stored["truncated"].any()
    assert not stored["rnn_policy_0"][3, 1].any()
    expected = env.logged("rewards")[:-1] + 0.5 * stored["returns"][1:]
    torch.testing.assert_close(stored["returns"][:-1], expected)


def test_so_does_an_off_policy_agent():
    env = Logged(Noise(0, 0))
    agent = frozen(ddpg, env, {"time_limit_bootstrap": False})
    forgetting_after(2, env, agent)
    positions, targets = map(torch.cat, zip(*trained_targets(env, agent, 12), strict=True))
    env.log[2]["truncated"] = SECOND  # for the oracle's states alone
    following = successor_values(agent, lambda model: model.living_through(env)).roll(-1, 0)
    expected = (env.logged("rewards") + DISCOUNT * following).flatten(0, 1)
    assert 2 * 4 + 1 in positions
    torch.testing.assert_close(targets, expected[positions], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [ppo, sac])
def test_forgetting_with_a_reset_of_the_environment_truncates_its_episodes(make):
    env = Noise(0, 0)
    agent = training(make(env))
    interact(env, agent, range(3))
    agent.reset_states()
    interact(env, agent, range(3, 5))  # which resets the environment
    assert agent.memory.tensors["truncated"][:5, :, 0].all(1).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("steps", [12, 15])
def test_a_demonstration_as_long_as_the_memory_replaces_all_of_it(steps):
    env, shown = Logged(Noise()), Logged(Noise())
    agent = training(sac(env, memory_size=12, learning_rate=0.0, batch_size=32))
    interact(env, agent, range(14))
    shown.generator.manual_seed(2)
    shown.reset()
    for _ in range(steps):
        shown.step(torch.zeros(4, 2))
        step = {name: x for name, x in shown.log[-1].items() if name != "finals"}
        agent.memory.add_samples(**{OBSERVATIONS: step.pop("observations")}, **step)
    del shown.log[:-12]
    shown.log[-1]["truncated"].fill_(True)
    for model in agent.models.values():
        model.calls.clear()
    agent.post_interaction(timestep=14, timesteps=99)
    assert_features_are_lived(shown, agent)


def test_a_trained_agent_can_be_copied_and_its_memory_pickled():
    env = Noise(gives_finals=True)
    agent = sac(env)
    trainer(env, agent, 10).train()
    assert b"fastrnn" not in pickle.dumps(agent.memory)
    for model in agent.models.values():
        model.calls.clear()
    train_and_expect_change(env, copy.deepcopy(agent), 10)


@pytest.mark.parametrize("own_step", [False, True])
def test_a_graphed_step_needs_no_framework_and_leaves_the_optimizer_plain(own_step):
    learnt, seen = [], []
    for ours in (False, True):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(3, 1), torch.randn(5, 3)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if own_step:
            optimizer.step = lambda step=optimizer.step: seen.append(step())
        optimizer.register_step_pre_hook(
            lambda *_, group=optimizer.param_groups[0]: seen.append((group["lr"], group["fused"]))
        )
        step = GraphedStep(Graphs(False, DEVICE), DEVICE)

        def learn(x, step=step, layer=layer, optimizer=optimizer):
            step.backward([layer(x).square().mean()], [optimizer])
            step.optimize(optimizer)

        scaler = torch.amp.GradScaler("cpu", enabled=False)
        call = step.prepare("learning", learn, [optimizer], scaler, Conditions)
        for _ in range(3):
            if ours:
                call(x)
            else:
                optimizer.zero_grad()
                layer(x).square().mean().backward()
                optimizer.step()
            scheduler.step()
        learnt.append(layer.state_dict())
    torch.testing.assert_close(*learnt)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
