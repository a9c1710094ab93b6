"""Nothing is lost when a run is stopped, killed, or taken back to an earlier checkpoint."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastrnn._cli import folder
from fastrnn._cli.training import Training
from fastrnn._rl import sigterm
from tests.cli.conftest import Old
from tests.cli.runs import CPU, RUN, after_steps, contents, episodes, shortened, stored
from tests.processes import ROOT, python

OLD = "--env tests.cli.conftest:Old-v0 --eval-episodes 0"


def checkpoint_names(place="checkpoints"):
    return {file.stem.removeprefix("agent_") for file in (RUN / place).glob("*.pt")}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it kills forks")
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_run_that_is_killed_at_random_logs_each_episode_once(fastrnn, seed):
    """Each checkpoint comes at the end of an episode, so a resumed run drops none."""
    flags = shortened("sac", experiment={"checkpoint_interval": 6, "write_interval": 3})
    line = f"train {flags} {OLD} --num-envs 1 --timesteps 48 --eval-every 12 --eval-episodes 1"
    done = python("-m", "tests.cli.killed", seed, *line.split(), cwd=".", PYTHONPATH=python_path())
    assert int(done.stdout) >= 10
    assert done.stderr == "" or "48 transitions already" in done.stderr
    assert [episode["transitions"] for episode in episodes()] == list(range(3, 49, 3))
    evaluations = {row["transitions"]: row["return"] for row in episodes("evaluations.csv")}
    assert len(episodes("evaluations.csv")) == len(evaluations) == 4
    assert checkpoint_names() == {"best_agent", *map(str, range(6, 49, 6))}
    for at in range(6, 49, 6):
        assert stored(f"checkpoints/agent_{at}.pt")["run"]["transitions"] == at
    assert stored(folder.BEST)["run"]["transitions"] == max(evaluations, key=evaluations.get)
    assert [path.name for path in RUN.rglob("*") if path.is_dir()] == ["checkpoints"]
    points = EventAccumulator("run").Reload().Scalars("Reward / Total reward (mean)")
    assert [point.step for point in points] == list(range(3, 49, 3))


def python_path():
    return os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])


def windows(agent):
    """Every window that the agent can draw, from the oldest, with the states that start it."""
    memory = agent._memory
    replay, count = memory.replay, memory.num_envs
    slots = torch.arange(replay._complete - len(replay), replay._complete) % replay._slots
    sample = replay.sample((slots[:, None] * count + torch.arange(count)).flatten())
    states = {role: torch.cat(own).transpose(0, 1) for role, own in sample.states.items()}
    return memory.windows(sample.positions, spare=1) | states


@pytest.fixture
def trainings(monkeypatch):
    found, run = [], Training.run
    monkeypatch.setattr(Training, "run", lambda self, path: found.append(self) or run(self, path))
    return found


def resumed(*changes):
    settings = folder.Settings(RUN / "config.yaml", [("trainer.timesteps", 99), *changes])
    return Training(settings, CPU, RUN).agent


@pytest.mark.parametrize(("size", "new_size"), [(99, 99), (11, 11), (11, 99), (99, 8)])
def test_the_replay_memory_comes_back_with_its_states(fastrnn, trainings, size, new_size):
    """The run ends after a window and before its lookahead, so no window has the last step."""
    flags = shortened("sac", burn_in=1)
    fastrnn(f"train {flags} {OLD} --timesteps 27 --set memory.memory_size={size}")
    expected, found = (
        windows(trainings[0].agent),
        windows(resumed(("memory.memory_size", new_size))),
    )
    count = len(found["rewards"])
    assert count == len(expected["rewards"]) if new_size >= size else count == 2 * 2
    assert expected["critic_1"].any() & ~expected["trained"].all()
    torch.testing.assert_close(found, {n: x[-count:] for n, x in expected.items()}, rtol=0, atol=0)


def test_a_resumed_agent_learns_at_once_and_no_checkpoint_holds_the_memory(fastrnn, trainings):
    fastrnn(f"train {shortened('td3')} {OLD} --timesteps 16")
    assert len({file.stat().st_size for file in RUN.glob("checkpoints/agent_[123]?.pt")}) == 1
    steps = stored()["critic_optimizer"]["state"][0]["step"]
    assert "nothing was learnt" not in fastrnn("train --resume run --timesteps 17")
    assert stored()["critic_optimizer"]["state"][0]["step"] == steps + 1
    assert trainings[1].agent.memory.tensors["truncated"][14:17, 0, 0].tolist() == [1, 1, 0]

    (RUN / folder.REPLAY).write_bytes((RUN / folder.REPLAY).read_bytes()[:-9])
    assert "replay.npz is damaged" in fastrnn("train --resume run --timesteps 19", status=1)
    (RUN / folder.REPLAY).unlink()
    output = fastrnn("train --resume run --timesteps 19")
    assert "fills a new replay memory" in output
    assert "nothing was learnt" in output


@pytest.mark.parametrize("link", [os.symlink, os.link, shutil.copy])
def test_going_back_keeps_the_abandoned_files_apart(fastrnn, trainings, monkeypatch, link):
    pays = iter(range(10**6))  # so that each checkpoint is the best so far
    monkeypatch.setattr(Old, "pay", property(lambda _: next(pays), lambda *_: None), raising=False)
    fastrnn(f"train {shortened('sac')} {OLD} --timesteps 16")
    before = contents()
    (RUN / "agent.pt").unlink()
    try:
        link((RUN / "checkpoints/agent_16.pt").resolve(), RUN / "agent.pt")
    except OSError:
        pytest.skip("this user may make no links")
    pays = iter(range(0, -(10**6), -1))

    assert "checkpoints-earlier-1" in fastrnn("train --resume run --timesteps 12")
    assert checkpoint_names() == {"8", "16", "24", "best_agent"}
    assert checkpoint_names("checkpoints-earlier-1") == {"24", "32", "best_agent"}
    for file in RUN.glob("checkpoints-earlier-1/*"):
        assert (
            file.read_bytes() == before[RUN / ("checkpoints" * (file.suffix == ".pt")) / file.name]
        )
    for name in ("checkpoints/agent_16.pt", folder.BEST):
        assert (RUN / name).read_bytes() == before[RUN / "checkpoints/agent_16.pt"]
    assert (RUN / "checkpoints/agent_24.pt").read_bytes() == (RUN / "agent.pt").read_bytes()
    assert [episode["transitions"] for episode in episodes()] == [6, 6, 12, 12, 22, 22]
    first, second = (each.agent.memory.tensors["rewards"] for each in trainings)
    assert second[:8].equal(first[:8])
    assert (second[8:12] < 1).all()


def test_a_run_without_agent_pt_is_not_begun_again(fastrnn):
    fastrnn(line := f"train {shortened('ppo')} {OLD} --timesteps 4")
    (RUN / "agent.pt").unlink()
    before = contents()
    assert "copy a checkpoint there" in fastrnn("train --resume run", status=1)
    assert "checkpoints exists" in fastrnn(line, status=1)
    assert contents() == before


def test_a_folder_with_the_users_own_configuration_is_no_run(fastrnn):
    shortened("ppo")
    Path("mine.yaml").rename("config.yaml")
    before = Path("config.yaml").read_text()
    assert "give --config config.yaml" in fastrnn("train --resume .", status=1)
    assert Path("config.yaml").read_text() == before


def test_a_task_with_32_bit_seeds_starts_and_resumes_with_any_seed(fastrnn):
    fastrnn(f"train {shortened('ppo')} --env Old-v0 --timesteps 1 --seed 65535")
    fastrnn("train --resume run --timesteps 2")
    fastrnn(f"train {shortened('ppo')}2 --env Old-v0 --timesteps 1 --seed {2**32 - 1}")


def test_a_full_disk_gets_one_line_and_leaves_the_last_checkpoint(fastrnn, monkeypatch):
    def half(path, data):
        write(path, data[:99])
        raise OSError(errno.ENOSPC, "No space left on device")

    write = Path.write_bytes
    with monkeypatch.context() as patch:
        after_steps(patch, 5, lambda: patch.setattr(Path, "write_bytes", half))
        (error,) = fastrnn(f"train {shortened('ppo')} {OLD} --timesteps 8", status=1).splitlines()
    assert "No space left" in error
    assert stored()["run"]["transitions"] == 8
    assert not list(RUN.rglob("*draft*"))
    assert "trained on 8 transitions" in fastrnn(error.split("`")[1].removeprefix("fastrnn"))


def test_ctrl_c_in_an_evaluation_loses_nothing(fastrnn, monkeypatch):
    def ctrl_c_after(steps, line):
        with monkeypatch.context() as patch:
            after_steps(patch, steps, lambda: signal.raise_signal(signal.SIGINT))
            return fastrnn(line, status=130)

    flags = f"{shortened('ppo')} --env Old-v0 --eval-episodes 1 --eval-every 6"
    assert "interrupted: go on with" in ctrl_c_after(4, f"train {flags} --timesteps 6")
    assert (stored()["run"]["transitions"], episodes("evaluations.csv")) == (6, [])
    ctrl_c_after(3 + 2 * 3 + 1, "train --resume run")  # in the evaluation after the run
    assert fastrnn.errors == "fastrnn: interrupted\n"
    assert [row["transitions"] for row in episodes("evaluations.csv")] == [8, 12]
    ctrl_c_after(1, "eval run")
    assert fastrnn.errors == "fastrnn: interrupted\n"


def test_a_second_ctrl_c_waits_for_a_save():
    stop, saved = sigterm.Stop(), []

    @sigterm.postponed()
    def save():
        signal.raise_signal(signal.SIGINT)
        saved.append(True)

    with stop.listening():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            save()
    assert saved


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_a_run_under_nohup_goes_on(fastrnn, monkeypatch):
    after_steps(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGHUP))
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "trained on 8 " in fastrnn(f"train {shortened('ppo')} {OLD} --timesteps 4")
    finally:
        signal.signal(signal.SIGHUP, earlier)
