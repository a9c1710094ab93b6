"""`fastrnn export`: a run's latest policy, in a file that runs without fastrnn."""

from pathlib import Path

import torch

from fastrnn._cli import refusing
from fastrnn._cli.eval import load
from fastrnn.skrl import export_policy


def run(path: Path, file: Path) -> int:
    with refusing():
        if file.exists():
            raise ValueError(f"{file} exists: remove it, or give another name")
        settings, agent, _ = load(path, torch.device("cpu"))
        export_policy(agent, file)
    appended = [name for name in ("action", "reward") if settings.own[f"previous_{name}"]]
    inputs = ", then the previous ".join(["the observation", *appended])
    print(f"saved {file}, whose first input is {inputs}")
    return 0
