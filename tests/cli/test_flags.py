"""The flags for real work: overrides, seeds, processes, evaluation, videos, plots and W&B."""

import multiprocessing
import os
import re
import signal
import statistics
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastrnn._cli import folder, overrides, plot, tasks
from tests.cli.conftest import SAVE_FIGURE, Old
from tests.cli.runs import RUN, after_steps, episodes, final_return, shortened, stored

OLD = "--env tests.cli.conftest:Old-v0"
IN_PROCESSES = "--set x-fastrnn.vectorization=async"


def means(output):
    return [float(mean) for mean in re.findall(r"mean: (\S+),", output)]


def assert_same_run(first, second):
    weights = (torch.load(Path(path, "agent.pt"))["policy"] for path in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert len({Path(path, "episodes.csv").read_text() for path in (first, second)}) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0100", 100),
        ("no", False),
        ("null", None),
        ("[64, lstm: 32]", [64, {"lstm": 32}]),
        ("'12'", "12"),
        *((text, text) for text in ("fix: try #3", "*a", "a=b", "=", "<<", "1:30", "2027-01-01")),
        *((text, text) for text in ("C:\\runs\\new", "!!python/name:os.system", "größe")),
    ],
)
def test_a_value_of_set_is_read_as_it_was_meant(text, expected):
    assert overrides.read(f"a.b = {text}") == ("a.b", expected)


def test_set_changes_one_key_and_not_what_shares_its_anchor():
    cfg = yaml.safe_load("{a: &x [{b: 1}], c: *x}")
    overrides.set_key(cfg, "c.0.b", 2)
    overrides.set_key(cfg, "d.e", 3)
    assert cfg == {"a": [{"b": 1}], "c": [{"b": 2}], "d": {"e": 3}}
    cfg = {"models": {"separate": False, "policy": {"x": 1}, "value": {}}}
    overrides.set_key(cfg, "models.*.x", 2)
    assert cfg == {"models": {"separate": False, "policy": {"x": 2}, "value": {"x": 2}}}


@pytest.mark.parametrize(("label", "meant"), [("none", "none"), ("'007'", "007"), ("None", None)])
def test_overrides_reach_the_agent_and_the_task_and_are_stored(fastrnn, label, meant):
    keys = f"pay=1e3 length=2 label={label}".split()
    flags = " ".join(f"--set x-fastrnn.env_kwargs.{key}" for key in keys)
    flags += " --set agent.learning_rate=3e-4 --num-envs 3 --timesteps 4"
    fastrnn(f"train {shortened('ppo')} {OLD} {flags}")
    assert stored()["optimizer"]["param_groups"][0]["initial_lr"] == 3e-4
    assert [episode["transitions"] for episode in episodes()] == [6, 6, 6, 12, 12, 12]
    Old.label = "stale"
    assert final_return(fastrnn("eval run")) == pytest.approx(2000, abs=2)
    assert Old.label == meant


def test_each_seed_gets_a_run_and_the_last_line_is_their_median(fastrnn, monkeypatch):
    line = f"train {shortened('ppo')} {OLD} --timesteps 4 --set x-fastrnn.env_kwargs.length=2"
    with monkeypatch.context() as patch:
        after_steps(patch, 4 + 4 + 1, lambda: signal.raise_signal(signal.SIGINT))
        fastrnn(f"{line} --seed 1 2 10", status=130)
    assert "--resume run in" in fastrnn(f"{line} --seed 1 2 10", status=1)
    assert "such as run" in fastrnn("eval run", status=1)
    output = fastrnn("train --resume run")
    assert re.findall(r"trained on (\d)", output) == ["4", "8"]
    assert final_return(output) == pytest.approx(statistics.median(means(output)), abs=0.05)
    assert len(set(means(output))) == 3
    assert means(fastrnn(f"{line} --seed 10 --out alone")) == means(output)[2:]
    assert_same_run("run/seed-10", "alone")


def test_evaluations_choose_the_best_and_leave_the_training_as_it_is(fastrnn):
    line = f"train {shortened('ppo', learning_rate=0.1)} {OLD} --timesteps 16"
    assert "return:" not in fastrnn(f"{line} --eval-episodes 0 --out plain")
    fastrnn(f"{line} --eval-every 7 --eval-episodes 3")
    assert_same_run("plain", RUN)
    rows = {row["transitions"]: row["return"] for row in episodes("evaluations.csv")}
    assert list(rows) == [8, 14, 22, 28, 32]
    assert stored(folder.BEST)["run"]["transitions"] == max(rows, key=rows.get)
    expected = {"best": max(rows.values()), "latest": rows[32], "agent_8.pt": rows[8]}
    for name, mean in expected.items():
        found = means(fastrnn(f"eval run --episodes 3 --checkpoint {name}"))
        assert found == pytest.approx([mean], rel=1e-4)
    assert means(fastrnn("eval run --episodes 3 --seed 9")) != pytest.approx([rows[32]], rel=1e-4)
    assert "found no absent.pt" in fastrnn("eval run --checkpoint absent.pt", status=1)

    onnx = pytest.importorskip("onnx")
    fastrnn("export run early.onnx --checkpoint run/checkpoints/agent_8.pt --rows 1")
    graph = onnx.load("early.onnx").graph
    assert all(d.dim_value for x in graph.input for d in x.type.tensor_type.shape.dim)
    weights = [onnx.numpy_helper.to_array(x).tolist() for x in graph.initializer]
    biases = (x for name, x in stored("checkpoints/agent_8.pt")["policy"].items() if "bias" in name)
    assert next(biases).tolist() in weights


def test_an_evaluation_opens_no_more_environments_than_the_run_has(fastrnn, monkeypatch):
    monkeypatch.setattr(Old, "opened", 0)
    monkeypatch.setattr(Old, "most_opened", 0)
    fastrnn(f"train {shortened('ppo')} {OLD} --num-envs 1 --timesteps 1")
    fastrnn("eval run --episodes 5")
    assert (Old.most_opened, Old.opened) == (1, 0)


def test_environment_seeds_are_as_released_or_else_distinct_and_under_32_bits():
    assert tasks.episode_seed(65_535, 65_535) == 2**32 - 1
    seeds = {tasks.episode_seed(s, i) for s in (0, 1, 2**16, 2**32) for i in (0, 1, 2**16)}
    assert len(seeds) == 12
    assert max(seeds) < 2**32


def test_a_run_with_environments_in_processes_repeats_exactly(fastrnn, monkeypatch):
    """Its task draws on the global generators. A terminal's Ctrl-C reaches the workers too."""

    def ctrl_c():
        workers = multiprocessing.active_children()
        assert len(workers) == 2
        for worker in workers if os.name != "nt" else ():
            os.kill(worker.pid, signal.SIGINT)

    after_steps(monkeypatch, 2, ctrl_c)
    output = fastrnn(f"train {shortened('ppo')} {OLD} {IN_PROCESSES} --timesteps 8")
    assert means(fastrnn("train --config run/config.yaml --out again")) == means(output)
    assert_same_run(RUN, "again")
    assert not multiprocessing.active_children()


def test_a_worker_that_dies_gets_one_line_and_costs_no_training(fastrnn, monkeypatch):
    def kill():
        (worker := multiprocessing.active_children()[0]).kill()
        worker.join()

    after_steps(monkeypatch, 3, kill)
    assert "process has died" in fastrnn(f"train {shortened('ppo')} {OLD} {IN_PROCESSES}", status=1)
    assert stored()["run"]["transitions"] == 6
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_a_video_shows_an_episode_from_its_start_to_its_end(fastrnn, name):
    imageio = pytest.importorskip("imageio.v2")
    fastrnn(f"train {shortened('ppo')} {OLD} --timesteps 1")
    output = fastrnn(f"eval run --episodes 1 --video {name}")
    assert [x[..., 0].mean() for x in imageio.mimread(name)] == pytest.approx(
        [0, 50, 100, 150], abs=3
    )
    assert f"whose return is {means(output)[0]:.5g}" in output
    assert f"{name} exists" in fastrnn(f"eval run --video {name}", status=1)


def test_the_pendulum_can_be_filmed_and_a_task_without_pictures_gets_one_line(fastrnn, monkeypatch):
    imageio = pytest.importorskip("imageio.v2")
    monkeypatch.setattr("fastrnn._cli.pendulum.EPISODE_STEPS", 6)
    fastrnn(f"train {shortened('ppo')} --timesteps 1")
    fastrnn("eval run --video a.gif")
    first, *_, last = imageio.mimread("a.gif")
    assert (first[..., 0] != last[..., 0]).any()
    fastrnn(f"train {shortened('ppo')}2 --env Ending-v0 --timesteps 1")
    assert "render_mode" in fastrnn("eval run2 --video b.gif", status=1)
    assert not [name for name in os.listdir() if "draft" in name or name == "b.gif"]


def test_a_plot_has_the_median_and_range_of_runs_that_differ_only_in_seed(fastrnn):
    line = f"train {shortened('ppo')} {OLD} --timesteps 6 --eval-episodes 0"
    fastrnn(f"{line} --seed 1 2 3")
    fastrnn(f"{line} --set agent.discount_factor=0.5 --out other")
    for seed, value in ((1, 0), (2, 1), (3, 8)):
        Path(f"run/seed-{seed}/episodes.csv").write_text(f"t,r,l\n6,{value},3\n12,{-value},3\n")
    with mock.patch(SAVE_FIGURE, autospec=True) as save:
        fastrnn("plot run other run/seed-1 --out unsaved.png", renders=True)
    (axes,) = save.call_args.args[0].axes
    assert axes.lines[0].get_xydata().tolist() == [[6, 1], [12, -1]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices.tolist()}
    assert corners == {(6, 0), (6, 8), (12, 0), (12, -8)}
    seeds, other = (text.get_text() for text in axes.get_legend().get_texts())
    assert "3 runs" in seeds
    assert other == "PPO with LSTM layers, discount_factor=0.5"

    for _ in range(2):
        fastrnn("plot other --out a.svg", renders=True)
    Path("a.svg").write_text("<svg>mine</svg>")
    assert "a.svg exists" in fastrnn("plot other --out a.svg", status=1)


def test_a_shorter_run_leaves_the_median_where_it_ends():
    _, median, least, _ = plot.summary([[(10, 0), (20, 0), (30, 0)], [(9, 4), (19, 2)]])
    np.testing.assert_allclose([median, least], [[1.9, 1, 0], [0, 0, 0]])


def test_tensorboard_has_the_logged_episodes(fastrnn):
    fastrnn(f"train {shortened('ppo')} {OLD} --timesteps 4 --eval-episodes 0")
    events, returns = EventAccumulator("run").Reload(), [e["return"] for e in episodes()]
    for kind, expected in (("max", max), ("min", min), ("mean", statistics.fmean)):
        (point,) = events.Scalars(f"Reward / Total reward ({kind})")
        assert (point.step, point.value) == (8, pytest.approx(expected(returns), rel=1e-5))
    assert events.Scalars("Episode / Total timesteps (mean)")[0].value == 3


def test_wandb_that_is_missing_gets_one_line(fastrnn, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in fastrnn("train --set agent.experiment.wandb=true", status=1)
    assert not os.listdir()


@pytest.mark.slow
def test_wandb_gets_the_settings_and_the_numbers_in_its_offline_mode(fastrnn, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    flags = "--set agent.experiment.wandb=true --set agent.experiment.wandb_kwargs.project=abacus"
    fastrnn(
        f"train {shortened('ppo')} {OLD} --timesteps 8 --eval-every 8 --eval-episodes 1 {flags}"
    )
    wandb.teardown()
    (file,) = RUN.glob("wandb/offline-run-*/*.wandb")
    for text in ("abacus", "discount_factor", "Loss / Policy loss", "Evaluation / Total reward"):
        assert text.encode() in file.read_bytes()
