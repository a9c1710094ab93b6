import copy
import io
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tests.processes import ROOT
from tests.skrl.environments import Noise
from tests.skrl.sample_models import policy, value
from tests.skrl.setups import ddpg, ppo, sac, scaler, td3, train_and_expect_change, trainer
from tests.skrl.versions import OBSERVATION_SCALER, V1, ours_and_stock, stock

CFG = scaler("observation", 3) | {
    "learning_rate_scheduler": torch.optim.lr_scheduler.StepLR,
    "learning_rate_scheduler_kwargs": {"step_size": 3, "gamma": 0.9},
}
each_agent = pytest.mark.parametrize("make", [ppo, sac])


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "agent.pt")


def trained(make, **options):
    env = Noise()
    agent = make(env, **CFG | options)
    trainer(env, agent, 16).train()
    return agent


def contents(agent):
    """All that skrl's agents save."""
    parts = {name: part.state_dict() for name, part in agent.checkpoint_modules.items()}
    parts.pop("fastrnn", None)
    return copy.deepcopy({name: part.get("state", part) for name, part in parts.items()})


@pytest.mark.parametrize("make", [ppo, sac, td3, ddpg])
@pytest.mark.parametrize("theirs_saves", [False, True])
def test_pass_to_and_from_skrls_agents(path, make, theirs_saves):
    theirs = {"kind": stock(make.__name__)}
    saver = trained(make, **theirs if theirs_saves else {})
    loader = make(Noise(), **CFG, **{} if theirs_saves else theirs)
    saver.save(path)
    loader.load(path)
    torch.testing.assert_close(contents(loader), contents(saver), rtol=0, atol=0)
    train_and_expect_change(Noise(), loader, 16)


@ours_and_stock("sac")
def test_keep_the_entropy_coefficient(path, kind):
    saver, loader = trained(sac, kind=kind), sac(Noise(), kind=kind, **CFG)
    saver.save(path)
    loader.load(path)
    assert loader.log_entropy_coefficient == saver.log_entropy_coefficient
    assert loader._entropy_coefficient == saver._entropy_coefficient


@ours_and_stock("ppo")
def test_keep_ppos_scheduler(path, kind):
    saver, loader = trained(ppo, kind=kind), ppo(Noise(), kind=kind, **CFG)
    saver.save(path)
    loader.load(path)
    assert loader.scheduler.last_epoch == saver.scheduler.last_epoch == 16


def test_format_1_opens(path):
    stored = {"policy": policy(Noise).state_dict()}
    schedulers = {"critic_scheduler": {"kind": "StepLR", "state": {"last_epoch": 7}}}
    extras = {"format": 1, "schedulers": schedulers, "log_entropy_coefficient": torch.zeros(1)}
    torch.save(stored | {"fastrnn": extras}, path)
    agent = sac(Noise(), **CFG)
    with pytest.warns(match=r"lacks \['critic_1'"):
        agent.load(path)
    assert (agent.critic_scheduler.last_epoch, agent._entropy_coefficient) == (7, 1)


@ours_and_stock("ppo")
def test_the_other_versions_observation_scaler_loads(path, kind):
    saver, loader = trained(ppo, kind=stock("ppo")), ppo(Noise(), kind=kind, **CFG)
    saver.save(path)
    stored = torch.load(path, weights_only=False)
    stored["observation_preprocessor" if V1 else "state_preprocessor"] = stored.pop(
        OBSERVATION_SCALER
    )
    torch.save(stored, path)
    loader.load(path)
    torch.testing.assert_close(contents(loader), contents(saver))


def test_a_scaler_that_would_go_unused_gets_a_warning(path):
    trained(ppo).save(path)
    with pytest.warns(match=f"{OBSERVATION_SCALER}.*which this agent lacks"):
        ppo(Noise()).load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda stored: stored | {"value": value(Noise, hidden=9).state_dict()},
            r"in value, expected head.weight of shape \[1, 8\], found \[1, 9\]",
        ),
        (lambda stored: stored | {"value": value(Noise, cell=None).state_dict()}, "lacks .*rnn"),
        (lambda stored: stored | {"optimizer": {"state": {}}}, r"groups of \[13\] parameters"),
        (lambda stored: stored | {"fastrnn": {"format": 2}}, "format 1, found 2: upgrade fastrnn"),
        (lambda stored: stored["policy"], "expected an agent's checkpoint"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, change, message):
    trained(ppo).save(path)
    torch.save(change(torch.load(path, weights_only=False)), path)
    agent = ppo(Noise(), **CFG)
    before = contents(agent)
    with pytest.raises(ValueError, match=message):
        agent.load(path)
    torch.testing.assert_close(contents(agent), before, rtol=0, atol=0)


@each_agent
@pytest.mark.parametrize("periodic", [False, True])
def test_an_interrupted_save_leaves_the_earlier_file_whole(tmp_path, make, periodic):
    experiment = {"directory": str(tmp_path), "experiment_name": "run", "checkpoint_interval": 16}
    agent = trained(make, experiment=experiment | {"write_interval": 0})
    (file,) = (tmp_path / "run" / "checkpoints").iterdir()
    earlier = file.read_bytes()

    def die(data, path):
        with open(path, "wb") as draft:
            draft.write(b"half")
        raise KeyboardInterrupt

    with mock.patch.object(torch, "save", die), pytest.raises(KeyboardInterrupt):
        agent.write_checkpoint(timestep=16, timesteps=16) if periodic else agent.save(file)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], earlier)
    agent.load(file)


def test_a_resumed_scheduler_keeps_its_new_settings():
    file = io.BytesIO()
    trained(ppo).save(file)
    agent = ppo(Noise(), **CFG | {"learning_rate_scheduler_kwargs": {"step_size": 50}})
    agent.load(io.BytesIO(file.getvalue()))
    assert (agent.scheduler.last_epoch, agent.scheduler.step_size) == (16, 50)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def with_a_trap(path):
    torch.save(torch.load(path) | {"more": Trap(path.with_name("sprung"))}, path)


def in_torchs_old_format_with_a_trap(path):
    stored = torch.load(path) | {"more": Trap(path.with_name("sprung"))}
    torch.save(stored, path, _use_new_zipfile_serialization=False)


def with_zeros_over_weights(path):
    contents, weights = path.read_bytes(), torch.load(path)["value"]["rnn.weight_hh_l0"]
    path.write_bytes(contents.replace(weights.numpy().tobytes(), bytes(weights.nbytes)))


def without_schedulers(path):
    """It fails only once the models are loaded."""
    torch.save(torch.load(path) | {"fastrnn": {"format": 1}}, path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (with_a_trap, "mkdir"),
        (in_torchs_old_format_with_a_trap, "no checkpoint"),
        (with_zeros_over_weights, "CRC"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "cut short"),
        (lambda path: path.write_bytes(b""), "0 bytes"),
        (without_schedulers, "lacks 'schedulers'"),
    ],
)
def test_a_bad_file_is_named_runs_nothing_and_changes_nothing(tmp_path, spoil, cause):
    path, agent = tmp_path / "spoilt.pt", ppo(Noise(), **CFG)
    ppo(Noise(), **CFG).save(path)
    spoil(path)
    before = contents(agent)
    with pytest.raises(ValueError, match=rf"spoilt\.pt .*{cause}"):
        agent.load(path)
    torch.testing.assert_close(contents(agent), before, rtol=0, atol=0)
    assert not (tmp_path / "sprung").exists()


def test_a_rate_that_came_from_numpy_opens(path):
    ppo(Noise(), learning_rate=np.float64(0.25), **CFG).save(path)
    agent = ppo(Noise(), **CFG)
    agent.load(path)
    assert agent.optimizer.param_groups[0]["lr"] == 0.25


@each_agent
@pytest.mark.parametrize("version", [1, 2])
def test_what_the_first_release_wrote_opens_whole(make, version):
    file = ROOT / "tests" / "data" / f"format-1-skrl-{version}-{make.__name__}.pt"
    agent, stored = make(Noise(), **CFG), torch.load(file)
    agent.load(file)
    scaler = stored.pop("state_preprocessor" if version == 1 else "observation_preprocessor")
    stored[OBSERVATION_SCALER], extras = scaler, stored.pop("fastrnn")
    expected = {name: part.get("state", part) for name, part in stored.items()}
    torch.testing.assert_close(contents(agent), expected, rtol=0, atol=0)
    found = agent.checkpoint_modules["fastrnn"].state_dict()
    assert found["log_entropy_coefficient"] == extras["log_entropy_coefficient"]
    for name, saved in extras["schedulers"].items():
        assert getattr(agent, name).last_epoch == saved["state"]["last_epoch"] > 0
    train_and_expect_change(Noise(), agent, 10)


def scheduled(kind, **options):
    kind = getattr(torch.optim.lr_scheduler, kind)
    return {"learning_rate_scheduler": kind, "learning_rate_scheduler_kwargs": options}


@pytest.mark.parametrize(
    ("saved", "new", "message"),
    [
        (scheduled("PolynomialLR", total_iters=4), {}, "learning rate, 0, and not"),
        ({}, {"learning_rate": 0.02}, "not this agent's, 0.02"),
    ],
)
def test_a_loaded_rate_that_stays_is_explained(path, saved, new, message):
    trained(ppo, **saved).save(path)
    agent = ppo(Noise(), **CFG | saved | new)
    agent.load(path)
    with pytest.warns(match=message):
        trainer(Noise(), agent, 8).train()


def test_an_earlier_checkpoint_rewinds_a_running_agents_schedule(path):
    agent = trained(ppo, **scheduled("CosineAnnealingWarmRestarts", T_0=20, T_mult=2))
    agent.save(path)
    earlier = copy.deepcopy(agent.scheduler.state_dict())
    trainer(Noise(), agent, 8).train()
    agent.load(path)
    assert agent.scheduler.state_dict() == earlier


def test_a_second_run_in_a_folder_keeps_the_first_ones_files(tmp_path):
    experiment = {"directory": str(tmp_path), "experiment_name": "run", "checkpoint_interval": 8}
    experiment["write_interval"] = 99
    trained(ppo, experiment=experiment)
    earlier = {file.name: file.read_bytes() for file in tmp_path.glob("run/checkpoints/*")}
    with pytest.warns(match="another run wrote"):
        trained(ppo, experiment=experiment)
    assert sorted(earlier) == ["agent_16.pt", "agent_8.pt", "best_agent.pt"]
    assert {f.name: f.read_bytes() for f in tmp_path.glob("run/*-earlier-*/*")} == earlier


@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGHUP", marks=pytest.mark.slow)])
def test_an_ending_signal_leaves_a_checkpoint_of_a_whole_step(tmp_path, name):
    code = f"""
import signal
signal.signal(signal.{name}, signal.SIG_DFL)
from tests.skrl.environments import Noise
from tests.skrl.setups import sac, trainer
experiment = {{"directory": {str(tmp_path)!r}, "checkpoint_interval": 999, "write_interval": 0}}
agent = sac(Noise(), experiment=experiment)
agent.critic_optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.{name}))
trainer(Noise(), agent, 99).train()
"""
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.Signals[name]
    )
    (file,) = tmp_path.glob("*/checkpoints/agent_9.pt")
    assert torch.load(file)["policy_optimizer"]["state"][0]["step"] == 1
