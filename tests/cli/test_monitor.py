import csv
from pathlib import Path
from types import SimpleNamespace

import torch

from fastrnn._cli.monitor import Monitor

AGENT = {"checkpoint_modules": {}, "save": Path.touch}


def environment(device):
    """Its two rows earn 0.5 and 2 a step, and end every 50 and 70 steps."""
    steps = iter(range(1, 1000))

    def step(actions):
        now = next(steps)
        flags = [[now % 50 == 0], [False]], [[False], [now % 70 == 0]]
        return None, *(torch.tensor(x, device=device) for x in ([[0.5], [2]], *flags)), {}

    return SimpleNamespace(num_envs=2, step=step, device=device)


def test_episodes_are_logged_where_they_ended_whenever_the_device_is_read(tmp_path):
    env = environment("cpu")
    with Monitor(SimpleNamespace(**AGENT), env, lambda spent: None).following(tmp_path, 300, 110):
        for _ in range(150):
            env.step(None)
    _, *rows = csv.reader((tmp_path / "episodes.csv").read_text().splitlines())
    assert [tuple(map(float, row)) for row in rows] == [
        (100, 25, 50),
        (140, 140, 70),
        (200, 25, 50),
        (280, 140, 70),
        (300, 25, 50),
    ]


def test_most_steps_do_not_wait_for_the_device(tmp_path, monkeypatch):
    """A meta tensor has no values to read."""
    env = environment("meta")
    monitor = Monitor(SimpleNamespace(**AGENT), env, lambda spent: None)
    monkeypatch.setattr(monitor, "_save", lambda: None)
    with monitor.following(tmp_path, 300, 0):
        for _ in range(60):
            env.step(None)
    assert monitor.progress.transitions == 120
