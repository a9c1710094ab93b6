import dataclasses
import re

import pytest
import torch

from fastrnn._cli import main, recipe, tasks
from tests.processes import python

CPU = torch.device("cpu")


def final_return(output):
    return float(re.fullmatch(r"return: (-?\d+\.\d)", output.splitlines()[-1])[1])


@pytest.mark.parametrize(
    ("agent", "cell", "env"),
    [
        ("ppo", "lstm", None),
        ("sac", "gru", None),
        ("ppo", "gru", "CartPole-v1"),
        ("sac", "lstm", "Pendulum-v1"),
    ],
)
def test_train_saves_the_agent_that_it_scored(tmp_path, monkeypatch, capsys, agent, cell, env):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tasks, "EVALUATION_EPISODES", 10)
    flags = (
        f"--agent {agent} --cell {cell} --timesteps {256 if agent == 'ppo' else 204} --device cpu"
    )
    assert main(["train", *flags.split(), *(["--env", env] if env else [])]) == 0
    output = capsys.readouterr().out
    assert "backend: cpu" in output
    (folder,) = (tmp_path / "runs").iterdir()
    assert (folder / "learning-curve.png").read_bytes().startswith(b"\x89PNG")

    evaluation = tasks.make(env, 10, CPU, seed=1)
    chosen = (recipe.FOR_OTHER_TASKS if env else recipe.FOR_THE_PENDULUM)[agent]
    player = recipe.build(dataclasses.replace(chosen, cell=cell, timesteps=1), evaluation)
    player.init()
    player.load(folder / "agent.pt")
    assert tasks.evaluate(player, evaluation) == pytest.approx(final_return(output), abs=0.06)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Absent-v0", "cannot make the environment 'Absent-v0'"),
        ("--env CartPole-v1 --agent sac", r"Box actions for SAC, found Discrete\(2\)"),
    ],
)
def test_a_task_that_cannot_be_trained_leaves_no_folder(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", *flags.split(), "--out", str(tmp_path / "run")])
    assert not list(tmp_path.iterdir())


def test_the_seed_reaches_the_environment():
    first, again, other = (tasks.make("Pendulum-v1", 2, CPU, seed).reset()[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.isin(first, other).any()


def test_train_keeps_what_it_learnt_when_interrupted(tmp_path, monkeypatch):
    def interrupt(trainer):
        raise KeyboardInterrupt

    monkeypatch.setattr(tasks.SequentialTrainer, "train", interrupt)
    assert main(["train", "--out", str(tmp_path), "--device", "cpu"]) == 130
    assert "policy" in torch.load(tmp_path / "agent.pt", weights_only=True)


def test_train_never_overwrites_a_run(tmp_path, capsys):
    (tmp_path / "agent.pt").write_text("earlier")
    with pytest.raises(SystemExit, match="1"):
        main(["train", "--out", str(tmp_path)])
    assert "agent.pt exists" in capsys.readouterr().err
    assert (tmp_path / "agent.pt").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--timesteps", "0", "expected 1 to"),
        ("--seed", "-1", "expected 0 to"),
        ("--device", "abacus", "cannot compute on 'abacus'"),
        ("--cell", "rnn", "invalid choice"),
    ],
)
def test_wrong_flags(capsys, flag, value, message):
    with pytest.raises(SystemExit, match="2"):
        main(["train", flag, value])
    assert message in capsys.readouterr().err


def test_train_without_skrl_names_the_extra():
    code = "import sys; sys.modules['skrl'] = None; import fastrnn._cli as c; c.main(['train'])"
    assert "[skrl] extra" in python("-c", code, status=1).stderr


@pytest.mark.device
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_demo_learns(tmp_path, seed):
    output = python("-m", "fastrnn", "train", "--seed", seed, "--out", tmp_path).stdout
    print(output.splitlines()[-3:])
    assert final_return(output) >= -250
