"""What holds of all agents: acting, evaluation, and trainers."""

import pytest
import torch
from skrl.trainers.torch import StepTrainer

import fastrnn.skrl
from tests.skrl.environments import WAYS_TO_RESET, Logged, Noise
from tests.skrl.sample_models import policy, value
from tests.skrl.setups import (
    ddpg,
    make_agent,
    ppo,
    sac,
    td3,
    train_and_expect_change,
    trainer,
    weights,
)
from tests.skrl.versions import OBSERVATIONS, V1, act, evaluating, ours_and_stock

each_agent = pytest.mark.parametrize("make", [ppo, sac])
all_agents = pytest.mark.parametrize("make", [ppo, sac, td3, ddpg])


def each_with_stock(**options):
    """`ours_and_stock` for both agents, as `make` and `kind`."""
    cases = [
        pytest.param(make, *kind.values, id=f"{make.__name__}-{kind.id}", marks=kind.marks)
        for make in (ppo, sac)
        for kind in ours_and_stock(make.__name__, **options).args[1]
    ]
    return pytest.mark.parametrize(("make", "kind"), cases)


@each_with_stock()
def test_observations_are_stored_before_the_environment_overwrites_them(make, kind):
    env = Logged(Noise(reuse=True))
    agent = make(env, kind=kind)
    trainer(env, agent, 5).train()
    assert torch.equal(agent.memory.tensors[OBSERVATIONS][:5], env.logged("observations"))


@ours_and_stock("ppo", raises=Exception)
@pytest.mark.parametrize("with_value", [False] if V1 else [False, True])
def test_evaluation_remembers_with_or_without_a_value_model(kind, with_value):
    env = Logged(Noise())
    models = {"policy": policy(env)} | ({"value": value(env)} if with_value else {})
    trainer(env, ppo(env, models, kind), 20).eval()
    expected = models["policy"].head(models["policy"].living_through(env))
    torch.testing.assert_close(env.logged("actions"), expected)


@each_with_stock(faulty=[1])
def test_a_subclass_does_not_train_in_evaluation(make, kind):
    env = Noise()
    agent = make(env, kind=type("Subclass", (kind,), {}))
    before = weights(agent.policy)
    trainer(env, agent, 20).eval()
    torch.testing.assert_close(weights(agent.policy), before, rtol=0, atol=0)


def mean_actions(agent, rows=4):
    with torch.inference_mode():
        return act(agent, torch.ones(rows, 3))[1]["mean_actions"]


@each_with_stock()
def test_act_alone_advances_the_state(make, kind):
    agent = evaluating(make(Noise(), kind=kind))
    assert not torch.allclose(mean_actions(agent), mean_actions(agent))


@each_with_stock(raises=ValueError)
def test_a_new_number_of_rows_starts_from_zero(make, kind):
    agent = evaluating(make(Noise(), kind=kind))
    first, _ = mean_actions(agent), mean_actions(agent)
    torch.testing.assert_close(mean_actions(agent, rows=2), first[:2])


@ours_and_stock("sac", raises=KeyError)
def test_sac_plays_its_policy_at_timestep_zero(kind):
    agent = evaluating(sac(Noise(), kind=kind, random_timesteps=100))
    agent.policy.log_std.data.fill_(-20)
    actions, outputs = act(agent, torch.ones(4, 3))
    torch.testing.assert_close(actions, outputs["mean_actions"])


@each_agent
def test_reset_states_forgets(make):
    agent = evaluating(make(Noise()))
    episode = [mean_actions(agent) for _ in range(3)]
    agent.reset_states()
    assert all(torch.equal(mean_actions(agent), earlier) for earlier in episode[:2])
    agent.reset_states(torch.tensor([0, 1, 0, 0]))
    expected = torch.where(torch.arange(4)[:, None] == 1, episode[0], episode[2])
    torch.testing.assert_close(mean_actions(agent), expected)
    with pytest.raises(ValueError, match=r"done of shape \[4\] or \[4, 1\], found \[2\]"):
        agent.reset_states(torch.zeros(2))


@all_agents
def test_training_resumes_after_play(make):
    env = Noise()
    agent = evaluating(make(env))
    with torch.inference_mode():
        act(agent, torch.ones(7, 3))
    train_and_expect_change(env, agent, 16)


@each_agent
def test_step_and_sequential_trainers_take_the_same_actions(make):
    actions = []
    for stepped in (False, True):
        torch.manual_seed(0)
        env = Logged(WAYS_TO_RESET["on the next step"]())
        agent = make(env)
        if stepped:
            stepper = trainer(env, agent, 20, StepTrainer)
            if V1:  # whose StepTrainer fails on a single agent of any kind
                stepper.agents, stepper.agents_scope = [agent], [(0, env.num_envs)]
                stepper.num_simultaneous_agents = 2
            for timestep in range(20):
                stepper.train(timestep)
        else:
            trainer(env, agent, 20).train()
        actions.append(env.logged("actions"))
    torch.testing.assert_close(*actions, rtol=0, atol=0)


@all_agents
def test_mixed_precision(make):
    env = Noise()
    agent = make(env, mixed_precision=True)
    train_and_expect_change(env, agent, 24)
    assert {inputs["rnn"][0].dtype for inputs, _ in agent.policy.calls} == {torch.float32}


@pytest.mark.parametrize("kind", [fastrnn.skrl.PPO_RNN, fastrnn.skrl.SAC_RNN])
def test_cuda_graph(kind):
    def build(cuda_graph):
        return make_agent(kind, Noise(), {"policy": policy(Noise)}, 8, {}, cuda_graph=cuda_graph)

    assert mean_actions(evaluating(build(False))).shape == (4, 2)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        build(True)
    with pytest.raises(ValueError, match="'auto', True or False, found 'yes'"):
        build("yes")


@each_agent
@pytest.mark.parametrize("whole", [False, True])
def test_plays_without_being_told_to_evaluate(make, whole):
    env = Noise()
    cfg = {"random_timesteps": 100} if make is sac else {}
    agent = make(env, None if whole else {"policy": policy(env)}, **cfg)
    agent.policy.log_std.data.fill_(-20)
    with torch.inference_mode():
        agent.init()
    for rows in (4, 1):
        actions, outputs = act(agent, torch.ones(rows, 3))
        torch.testing.assert_close(actions, outputs["mean_actions"])


@each_agent
def test_statistics_follow_a_new_number_of_environments(tmp_path, make):
    experiment = {"directory": str(tmp_path), "write_interval": 99, "checkpoint_interval": 0}
    env = Noise(termination=0, truncation=0)
    agent = make(env, experiment=experiment)
    trainer(env, agent, 3).train()
    trainer(Noise(termination=1, num_envs=8), agent, 1).eval()
    assert agent.tracking_data["Episode / Total timesteps (max)"] == [1]


@pytest.mark.parametrize("overridden", [False, True])
def test_models_are_in_training_mode_for_the_update_alone(overridden):
    class Frozen(torch.nn.Identity):
        def train(self, mode=True):
            return super().train(False)

    env, modes = Noise(), set()
    agent = ppo(env, learning_epochs=1)
    layer = Frozen() if overridden else torch.nn.Identity()
    agent.policy.head = torch.nn.Sequential(layer, agent.policy.head)
    layer.register_forward_hook(lambda *_: modes.add((torch.is_grad_enabled(), layer.training)))
    trainer(env, agent, 9).train()
    assert modes == {(False, False), (True, not overridden)}
