"""What an iteration costs the host: no read from the device, and no work twice."""

import gymnasium
import pytest
import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR

from benchmarks.training.counting import counted
from fastrnn.skrl import PPO_RNN, SAC_RNN, SquashedGaussianMixin
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import Categorical, critics, policy, shared, value
from tests.skrl.setups import SCALERS, ddpg, ppo, sac, scaler, td3, trainer
from tests.skrl.versions import needs_v2, ours_and_stock, stock


def writing(folder, interval=10**6, checkpoints=0):
    experiment = {"write_interval": interval, "checkpoint_interval": checkpoints}
    return {"experiment": {"directory": str(folder), **experiment}}


def counts_of(env, agent, timesteps=24):
    run = trainer(env, agent, timesteps)
    with counted() as counts:
        run.train()
    return counts


@ours_and_stock("ppo")
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_ppo_reads_nothing(tmp_path, kind, mixed_precision):
    env, cfg = Noise(), SCALERS | writing(tmp_path) | {"learning_rate_scheduler": KLAdaptiveLR}
    cfg |= {"entropy_loss_scale": 0.1, "learning_epochs": 2, "mixed_precision": mixed_precision}
    assert not counts_of(env, ppo(env, None, kind, **cfg)).reads


def test_nor_with_discrete_actions_and_padding():
    env = Noise(action_space=gymnasium.spaces.Discrete(3))
    models = {"policy": Categorical(env), "value": value(env)}
    assert not counts_of(env, ppo(env, models, rollouts=7, learning_epochs=1)).reads


@ours_and_stock("sac")
def test_sac_reads_nothing(tmp_path, kind):
    env = Noise()
    models = {"policy": policy(env, mixin=SquashedGaussianMixin)} | critics(env)
    cfg = scaler("observation", 3) | writing(tmp_path) | {"grad_norm_clip": 1.0}
    assert not counts_of(env, sac(env, models, kind, **cfg), 12).reads


@pytest.mark.parametrize("make", [td3, ddpg])
def test_nor_do_td3_and_ddpg_with_noise_and_a_burn_in(tmp_path, make):
    env = Noise()
    agent = make(env, keywords={"burn_in": 2}, random_timesteps=2, **writing(tmp_path))
    assert not counts_of(env, agent, 12).reads


def test_a_kl_stop_reads_once_a_minibatch():
    env = Noise()
    assert counts_of(env, ppo(env, kl_threshold=99.0, learning_epochs=2)).reads.total() == 3 * 2 * 2


def test_a_step_of_sac_has_seven_recurrent_passes_and_three_backward():
    env, passes = Noise(), []
    agent = sac(env, learning_starts=6)
    run = trainer(env, agent, 7)
    for role, model in agent.models.items():
        model.rnn.register_forward_hook(
            lambda layer, x, y, role=role: passes.append((role, y[0].requires_grad))
        )
    with counted() as counts:
        run.train()
    assert passes[-7:] == [
        ("policy", True),
        *(("target_critic_1", False), ("target_critic_2", False)),
        *(("critic_1", True), ("critic_2", True)),
        *(("critic_1", False), ("critic_2", False)),
    ]
    expected = {"fastrnn.backward": 3, "aten._fused_adam_": 3, "aten._foreach_lerp_": 2}
    assert {name: counts.ops[name] for name in expected} == expected


def test_a_shared_trunk_runs_once_for_both_roles():
    env = Noise()
    counts = counts_of(env, ppo(env, shared(env), learning_epochs=1), 8)
    assert (counts.ops["fastrnn.forward"], counts.ops["fastrnn.backward"]) == (8 + 1 + 2, 2)


@needs_v2  # 1.4 restarts the first row's totals whenever any episode ends
@pytest.mark.parametrize(("rows", "rate"), [(4, 0.1), (300, 0.4)])
def test_episodes_are_written_and_the_best_is_kept_as_by_skrl(tmp_path, rows, rate):
    results = []
    for kind in (SAC_RNN, stock("sac")):
        env, written = Noise(rate, rate, num_envs=rows), {}
        agent = sac(env, kind=kind, learning_starts=999, **writing(tmp_path, 20, checkpoints=5))
        run = trainer(env, agent, 45)
        agent.writer.add_scalar = lambda tag, value, timestep, into=written: into.update(
            {} if "Stats" in tag else {(tag, timestep): float(value)}
        )
        run.train()
        best = agent.checkpoint_best_modules
        results.append([written, float(best["reward"]), best["timestep"]])
    assert len(results[0][0]) == 2 * 9
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_hundreds_of_steps_are_read_at_once_and_in_order(tmp_path):
    env = Logged(Noise())
    agent = sac(env, learning_starts=999, **writing(tmp_path))
    trainer(env, agent, 260).train()
    found = agent.tracking_data["Reward / Instantaneous reward (max)"]
    assert found == env.logged("rewards").flatten(1).amax(1).tolist()


def test_an_overridden_track_data_hears_at_once():
    heard = []
    kind = type("Logging", (PPO_RNN,), {"track_data": lambda self, tag, _: heard.append(tag)})
    trainer(Noise(), ppo(Noise(), kind=kind), 8).train()
    assert "Loss / Policy loss" in heard


def test_checkpoints_hold_skrls_plain_optimizer(tmp_path):
    agent, theirs = (
        ppo(Noise(), learning_rate_scheduler=KLAdaptiveLR),
        ppo(Noise(), kind=stock("ppo")),
    )
    trainer(Noise(), agent, 8).train()
    agent.save(tmp_path / "agent.pt")
    rate = agent.scheduler.get_last_lr()[0]
    (group,) = torch.load(tmp_path / "agent.pt", weights_only=False)["optimizer"]["param_groups"]
    assert type(group["lr"]) is float
    assert group.pop("initial_lr") != rate
    assert group == theirs.optimizer.state_dict()["param_groups"][0] | {"lr": rate}


def test_an_adapted_rate_is_a_number_to_whoever_looks():
    agent = ppo(Noise(), learning_rate_scheduler=KLAdaptiveLR, learning_epochs=1)
    for look in (
        lambda: agent.optimizer.param_groups[0]["lr"],
        lambda: agent.scheduler.get_last_lr()[0],
    ):
        trainer(Noise(), agent, 8).train()
        assert type(look()) is float


def test_an_optimizer_of_the_users_own_steps_and_adapts():
    agent = ppo(Noise())
    agent.optimizer = torch.optim.SGD(agent.policy.parameters(), lr=1e-5)
    agent.scheduler, before = KLAdaptiveLR(agent.optimizer), agent.policy.head.weight.clone()
    trainer(Noise(), agent, 8).train()
    assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(1e-5 * 1.5**8)
    assert not agent.policy.head.weight.equal(before)
