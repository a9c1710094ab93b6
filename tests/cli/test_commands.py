import os
import re
import shlex
import signal
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastrnn._cli import _parser, pendulum, tasks
from fastrnn._rl import returns, sigterm
from fastrnn.skrl import Runner, wrap_env
from tests.cli.conftest import Brief
from tests.cli.runs import (
    CPU,
    RUN,
    after_steps,
    contents,
    episodes,
    final_return,
    latest_agent,
    shortened,
    stored,
)
from tests.processes import ROOT, python


class Robot:
    """Plays one of the episodes of `fastrnn eval`."""

    def __init__(self, env, seed):
        env.reset(seed=seed)
        self.env, (self.seen, _), self.total, self.done = env, env.reset(), 0, False

    def apply(self, action):
        self.seen, reward, self.done, *_ = self.env.step(action)
        self.total += reward
        return reward

    def observe(self):
        return self.seen

    def episode_ended(self):
        return self.done

    def is_running(self):
        return not self.done


def mean_return_of_the_file(path, kind):
    """The loop of a robot, on the episodes that `fastrnn eval` plays."""
    policy, total = torch.jit.load(path), 0
    sizes = latest_agent().policy.get_specification().get("rnn", {}).get("sizes", [])
    for row in range(4):
        env = Brief(kind)
        env.reset(seed=2**16 + row)
        (observation, _), done = env.reset(), False
        previous = np.zeros(spaces.flatdim(env.action_space) + 1)
        states = [torch.zeros(size) for size in sizes]
        while not done:
            seen = [*spaces.flatten(env.observation_space, observation), *previous]
            actions, *states = policy(torch.tensor([seen], dtype=torch.float32), *states)
            action = actions.numpy().reshape(env.action_space.shape)[()]
            observation, reward, done, *_ = env.step(action)
            previous, total = [*spaces.flatten(env.action_space, action), reward], total + reward
    return total / 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("recipe", "cell", "kind"),
    [
        ("ppo", "gru", "Box"),
        pytest.param("ppo", "none", "Discrete", marks=pytest.mark.slow),
        ("ppo", "lstm", "MultiDiscrete"),
        ("sac", "none", "Box"),
        ("td3", "lstm", "Box"),
        pytest.param("ddpg", "rnn", "Box", marks=pytest.mark.slow),
    ],
)
def test_train_resume_eval_and_export_in_a_row(fastrnn, recipe, cell, kind):
    output = fastrnn(f"train {shortened(recipe)} --cell {cell} --env Brief{kind}-v0 --timesteps 8")
    assert f"backend: {'none' if cell == 'none' else 'cpu'}" in output
    assert re.search(r"16\.0/16\.0 .* transitions/s, return -?\d", output)
    assert "nothing was learnt" not in output
    first, earlier = stored(), episodes()
    assert any(f"_{cell}_" in name for name in first["policy"]) == (cell != "none")

    output = fastrnn("train --resume run --transitions 32 --device cpu")
    assert "trained on 16 transitions" in output
    assert not any(map(torch.equal, first["policy"].values(), stored()["policy"].values()))
    torch.testing.assert_close(stored("checkpoints/agent_16.pt")["policy"], first["policy"])
    assert episodes()[: len(earlier)] == earlier
    assert 16 < episodes()[-1]["transitions"] <= 32

    assert fastrnn("eval run --device cpu").splitlines() == output.splitlines()[-2:]
    fastrnn("export run policy.pt")
    mean = float(re.search(r"mean: (\S+),", output)[1])
    assert mean_return_of_the_file("policy.pt", kind) == pytest.approx(mean, rel=1e-3)
    assert final_return(output) == pytest.approx(mean, abs=0.051)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_robot_that_follows_the_export_page_earns_the_evaluated_return(fastrnn):
    output = fastrnn(f"train {shortened('ppo')} --env BriefUnsorted-v0 --timesteps 4")
    printed = fastrnn("export run exported/policy.onnx").splitlines()
    assert [line.split()[:3] for line in printed[2:]] == [
        ["0", "2", "velocity"],
        ["2", "2", "angle"],
        ["4", "2", "previous_action"],
        ["6", "1", "previous_reward"],
    ]
    loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[-1]
    robots = [Robot(Brief("Unsorted"), seed=2**16 + row) for row in range(4)]
    for robot in robots:
        exec(loop, {"robot": robot})
    mean = float(re.search(r"mean: (\S+),", output)[1])
    assert np.mean([robot.total for robot in robots]) == pytest.approx(mean, rel=1e-4)


def test_a_runs_folder(fastrnn):
    fastrnn(f"train {shortened('ppo')} --env BriefBox-v0 --transitions 25 --seed 3", renders=True)
    names = {path.name for path in (RUN / "checkpoints").iterdir()}
    assert names == {"agent_8.pt", "agent_16.pt", "agent_24.pt", "best_agent.pt"}
    assert (RUN / "learning-curve.png").read_bytes().startswith(b"\x89PNG")
    means = {
        end: np.mean([e["return"] for e in episodes() if end - 8 < e["transitions"] <= end])
        for end in (8, 16, 24)
    }
    assert stored("checkpoints/best_agent.pt")["run"]["transitions"] == max(means, key=means.get)
    assert 24 - 2 * 3 <= sum(episode["length"] for episode in episodes()) <= 24
    events = EventAccumulator("run").Reload()
    assert [event.step for event in events.Scalars("Loss / Policy loss")] == [8, 16, 24]

    # Its configuration is the whole of it, for the command and for a Runner.
    fastrnn("train --config run/config.yaml --device cpu")
    again = torch.load("runs/ppo-lstm-seed3-1/agent.pt", weights_only=True)
    torch.testing.assert_close(again["policy"], stored()["policy"], rtol=0, atol=0)
    env = gymnasium.make_vec("BriefBox-v0", 2, "sync")
    env = wrap_env(env, verbose=False, previous_action=True, previous_reward=True)
    cfg = Runner.load_cfg_from_yaml("run/config.yaml")
    cfg["trainer"]["close_environment_at_exit"] = False
    agent = Runner(env, cfg).agent
    agent.load("run/agent.pt")
    torch.testing.assert_close(agent.policy.state_dict(), again["policy"], check_device=False)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--agent SAC --cell gru",
        "--agent td3 --cell none",
        "--agent ddpg --cell rnn",
        "--env tests.cli.conftest:BriefDiscrete-v0",
    ],
)
def test_the_recipes_as_they_ship(fastrnn, monkeypatch, flags):
    monkeypatch.setattr(pendulum, "EPISODE_STEPS", 3)
    output = fastrnn(f"train {flags} --timesteps 1", renders=not flags)
    assert "nothing was learnt" in output
    assert final_return(output) != 0
    (path,) = Path("runs").iterdir()
    assert (path / "agent.pt").exists()


def test_the_rate_falls_along_the_budget_and_a_larger_budget_raises_it_again(fastrnn):
    def rate(transitions):
        return stored(f"checkpoints/agent_{transitions}.pt")["optimizer"]["param_groups"][0]["lr"]

    fastrnn(f"train {shortened('ppo', learning_rate=0.008)} --env BriefBox-v0 --transitions 16")
    fastrnn("train --resume run --transitions 32")
    expected = [0.008 * (1 - done / budget) for done, budget in ((6, 16), (14, 16), (22, 32))]
    assert [float(rate(end)) for end in (8, 16, 24)] == pytest.approx(expected)


@pytest.mark.parametrize("final", [0.99, None])
def test_lambda_rises_along_the_budget_and_goes_on_after_a_resume(fastrnn, monkeypatch, final):
    estimate, found = returns.estimate_advantages, []

    def recording(*arguments):
        found.append(arguments[-1])
        return estimate(*arguments)

    monkeypatch.setattr(returns, "estimate_advantages", recording)
    flags = shortened("ppo", {"final_gae_lambda": final}, gae_lambda=0.9)
    fastrnn(f"train {flags} --env BriefBox-v0 --transitions 16")
    fastrnn("train --resume run --transitions 32")
    spent = [6 / 16, 14 / 16, 22 / 32, 30 / 32] if final else [0] * 4
    assert [1 / (1 - found[i]) for i in range(0, len(found), len(found) // 4)] == pytest.approx(
        [10 * 10**x for x in spent]
    )


def test_an_agent_with_no_lambda_is_refused_a_final_one(fastrnn):
    flags = shortened("sac", {"final_gae_lambda": 0.99})
    assert "final_gae_lambda: expected null for SAC" in fastrnn(f"train {flags}", status=1)


def test_relative_noise_in_the_commands_section_reaches_the_agent(fastrnn):
    flags = shortened("td3", {"relative_noise": True})
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("relative_noise", "#", 1))
    fastrnn(f"train {flags} --env BriefBox-v0 --timesteps 1")
    assert yaml.safe_load((RUN / "config.yaml").read_text())["agent"]["relative_noise"]


@pytest.mark.parametrize("number", [signal.SIGINT, *sigterm.ENDING])
def test_a_signal_keeps_what_was_learnt_and_the_run_can_go_on(fastrnn, monkeypatch, number):
    before = signal.getsignal(number)
    after_steps(monkeypatch, 4, lambda: signal.raise_signal(number))
    line = f"train {shortened('ppo')} --env BriefBox-v0 --timesteps 8"
    output = fastrnn(line, status=128 + number)
    final_return(output)
    assert signal.getsignal(number) is before
    assert stored()["run"]["transitions"] == 10
    assert stored()["optimizer"]["state"]
    advice = re.search(r"`fastrnn (train --resume run)`", output)[1]
    assert "trained on 6 transitions" in fastrnn(advice)


def test_an_environment_that_fails_costs_no_training(fastrnn, monkeypatch):
    after_steps(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fastrnn(f"train {shortened('ppo')} --env BriefBox-v0")
    assert stored()["run"]["transitions"] == 6


def test_nothing_overwrites_a_run(fastrnn, monkeypatch):
    line, errors = f"train {shortened('ppo')} --env BriefBox-v0 --timesteps 6", []
    rivals = line, "train --resume run --timesteps 99"
    after_steps(monkeypatch, 5, lambda: errors.extend(fastrnn(r, status=1) for r in rivals))
    fastrnn(line)
    assert "give another --out" in errors[0]
    assert "another run is training in run" in errors[1]

    before = contents()
    for other, message in [
        (line, "agent.pt exists"),
        ("export run run/agent.pt", "agent.pt exists"),
        ("export run policy.txt", "ends in .onnx or .pt"),
        ("train --resume run", "give --transitions 14 or more"),
        ("train --resume run --transitions 99 --seed 0", "leave out --seed"),
    ]:
        assert message in fastrnn(other, status=1)
    assert contents() == before

    (RUN / "agent.pt").write_bytes(before[RUN / "agent.pt"][:999])
    assert "agent.pt" in fastrnn("eval run", status=1)


@pytest.mark.parametrize("name", ["agent.pt", "learning-curve.png", "config.yaml", "episodes.csv"])
def test_train_keeps_a_file_of_the_users(fastrnn, name):
    Path(name).write_text("earlier")
    assert f"{name} exists" in fastrnn("train --out .", status=1)
    assert contents() == {Path(name): b"earlier"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train --timesteps 0", 2, "expected 1 to"),
        ("train --transitions 1.5", 2, "expected 1 to"),
        ("train --transitions 30k", 2, "in digits"),
        ("train --transitions 9 --timesteps 9", 2, "not allowed with"),
        ("train --seed -1", 2, "expected 0 to"),
        ("train --device abacus", 2, "cannot compute on 'abacus'"),
        ("train --cell transformer", 2, "invalid choice"),
        ("eval run --episodes 0", 2, "expected 1 to"),
        ("train --transitions 3", 1, "a step of each environment"),
        ("train --env Absent-v0", 1, "cannot make the environment 'Absent-v0'"),
        ("train --env absent:Task-v0", 1, "No module named 'absent'"),
        ("train --env .mod:Id", 1, "cannot begin with a dot"),
        ("train --env :Id", 1, "cannot make the environment"),
        ("train --seed 1 2 1", 1, "each --seed once"),
        ("train --num-envs 0", 2, "expected 1 to"),
        ("train --set agent.rollouts", 1, "KEY=VALUE"),
        ("train --set rollouts=4", 1, "a key that begins with"),
        ("train --set agent.rolouts=4", 1, "did you mean 'rollouts'"),
        ("train --set agent.discount_factor=0,99", 1, "found '0,99'"),
        ("train --set agent.learning_rate=open('x','w')", 1, "expected a number"),
        ("train --set agent.rollouts.x=4", 1, "agent.rollouts is the value"),
        ("train --set models.policy.network.9.layers=[4]", 1, "from 0 to 0"),
        ("train --set agent.learning_rate=[1", 1, "--set agent.learning_rate, line 1"),
        ("train --set x-fastrnn.vectorization=async", 1, "without --env"),
        ("train --env Old-v0 --set x-fastrnn.vectorization=threads", 1, "['sync', 'async']"),
        ("train --env Old-v0 --set x-fastrnn.env_kwargs.lenght=4", 1, "'lenght'"),
        ("train --env Old-v0 --set x-fastrnn.env_kwargs.length=0", 1, "AssertionError"),
        ("plot . --out a.png", 1, "expected a run's folder"),
        ("plot . --out a.doc", 1, "expected --out to end in"),
        ("train --env CartPole-v1 --agent sac", 1, "Box actions for SAC, found Discrete(2)"),
        ("train --env BriefMultiBinary-v0", 1, "TransformAction"),
        ("train --env BriefOffset-v0", 1, "starts at 0"),
        ("train --env BriefText-v0", 1, "observations of a fixed size"),
        ("train --config absent.yaml", 1, "absent.yaml"),
        ("train --config mine.yaml --agent sac", 1, "mine.yaml is for PPO"),
        ("train --out mine.yaml", 1, "expected a folder"),
        ("train --resume absent", 1, "expected a run's folder"),
        ("eval .", 1, "found no config.yaml"),
        ("export absent policy.pt", 1, "expected a run's folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(fastrnn, line, status, message):
    shortened("ppo")
    (error,) = fastrnn(line, status).splitlines()
    assert message in error
    assert os.listdir() == ["mine.yaml"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class: PPO", "class: [", "mine.yaml, line"),
        ("class: PPO", "class: DQN", "agent.class"),
        ("rollouts: 4", "rollout: 4", "did you mean 'rollouts'"),
        ("num_envs: 2", "num_envs: 0", "x-fastrnn.num_envs"),
        ("final_gae_lambda: 0.98", "final_gae_lambda: 98", "at most 1"),
        ("previous_action", "last_action", "x-fastrnn: expected keys among"),
        ("timesteps:", "# timesteps:", "trainer.timesteps"),
        ("write_interval: 4", "write_interval: often", "agent.experiment.write_interval"),
        ("- lstm:", "- lstn:", "layers[2]"),
        ("write_interval: 4", "write_interval: -1", "write_interval: expected a whole number of 0"),
        ("checkpoint_interval: 4", "checkpoint_interval: .inf", "checkpoint_interval: expected"),
        ("write_interval: 4", "store_separately: True", "store_separately would have no effect"),
        ("class: SequentialTrainer", "headless: False", "trainer.headless would have no effect"),
        ("rollouts: 4", "learning_rate_scheduler: LinearLR", "x-fastrnn.decay_learning_rate"),
        ("num_envs: 2", "relative_noise: True", "relative_noise would have no effect"),
        ("x-fastrnn", "x-fastrn", "move its keys to x-fastrnn"),
        ("write_interval: 4", "wandb: maybe", "wandb: expected True or False"),
        ("trainer:", "x-loop: &loop [*loop]\ntrainer:", "32 levels"),
    ],
)
def test_a_bad_configuration_gets_one_line(fastrnn, old, new, message):
    flags = shortened("ppo")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace(old, new))
    (error,) = fastrnn(f"train {flags}", status=1).splitlines()
    assert message in error
    assert os.listdir() == ["mine.yaml"]


def test_the_commands_section_and_auto_may_be_in_any_case(fastrnn):
    flags = shortened("ppo", {"num_envs": "AUTO", "env": "BriefBox-v0"})
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("x-fastrnn", "x-FastRNN"))
    output = fastrnn(f"train {flags} --timesteps 1")
    assert "on BriefBox-v0" in output
    assert "trained on 32 transitions" in output


def test_a_scheduler_sets_the_rate_where_the_command_does_not(fastrnn):
    halving = {"learning_rate_scheduler_kwargs": {"gamma": 0.5}, "learning_rate": 0.008}
    own = {"decay_learning_rate": False}
    flags = shortened("ppo", own, learning_rate_scheduler="ExponentialLR", **halving)
    fastrnn(f"train {flags} --env BriefBox-v0 --timesteps 8")
    assert stored()["optimizer"]["param_groups"][0]["lr"] == 0.002


def test_a_configuration_that_can_only_play_gets_one_line(fastrnn):
    flags = shortened("ddpg")
    cfg = yaml.safe_load(Path("mine.yaml").read_text())
    cfg["models"] = {"policy": cfg["models"]["policy"]}
    Path("mine.yaml").write_text(yaml.safe_dump(cfg))
    assert "found no ['critic'" in fastrnn(f"train {flags}", status=1)
    assert os.listdir() == ["mine.yaml"]


def test_a_configuration_written_for_isaac_lab_trains(fastrnn, monkeypatch):
    monkeypatch.setattr(pendulum, "EPISODE_STEPS", 3)
    Path("ant.yaml").write_text((ROOT / "examples/isaac_lab/ant.yaml").read_text())
    assert "nothing was learnt" not in fastrnn("train --config ant.yaml --timesteps 16 --cell none")
    assert os.listdir("runs") == ["ppo-none-seed42-1"]


def test_a_module_in_the_working_directory_can_register_the_task(fastrnn, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    Path("my_tasks.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'tests.cli.conftest:Brief', kwargs={'kind': 'Discrete'})"
    )
    assert tasks.bare("my_tasks:Mine-v0", {}).action_space == spaces.Discrete(4)


def test_the_seed_reaches_the_environment():
    first, again, other = (tasks.make("Pendulum-v1", 2, CPU, seed).reset()[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.isin(first, other).any()


@pytest.mark.filterwarnings("ignore:.* NaN or infinite")
def test_values_that_are_not_finite_are_left_out_of_the_log_and_the_evaluation(fastrnn):
    output = fastrnn(f"train {shortened('ppo')} --env Faulty-v0 --timesteps 8")
    assert [episode["return"] for episode in episodes()] == [2] * 4
    assert stored()["run"] == {"transitions": 16, "best_return": 2}
    assert final_return(output) == 2


@pytest.mark.parametrize(
    ("task", "expected"), [("Limited", 15), ("LimitedInside", 15), ("Ending", 15), ("Endless", 10)]
)
def test_evaluation_cuts_only_an_episode_that_would_never_end(fastrnn, monkeypatch, task, expected):
    monkeypatch.setattr("fastrnn._cli.evaluation.LONGEST_EPISODE", 10)
    output = fastrnn(f"train {shortened('ppo')} --env {task}-v0 --timesteps 1")
    assert final_return(output) == expected
    assert ("were cut" in output) == (task == "Endless")


def test_the_pages_commands_parse():
    lines = re.findall(r"^fastrnn (.*)", (ROOT / "docs/command.md").read_text(), re.M)
    found = {_parser().parse_args(shlex.split(line, comments=True)).command for line in lines}
    assert found >= {"train", "eval", "export"}


def test_train_without_skrl_names_the_extra(fastrnn, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastrnn._cli.train", None)
    assert "[skrl] extra" in fastrnn("train", status=1)


@pytest.mark.slow
def test_no_command_imports_skrl_before_it_is_needed():
    code = "import sys; sys.modules['skrl'] = None; import fastrnn._cli as c; c.main(['train'])"
    assert "[skrl] extra" in python("-c", code, status=1).stderr


@pytest.mark.device
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_demo_learns(tmp_path, seed):
    output = python("-m", "fastrnn", "train", "--seed", seed, "--out", tmp_path).stdout
    print(output.splitlines()[-4:])
    assert final_return(output) >= -250
