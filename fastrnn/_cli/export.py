"""`fastrnn export`: writes a run's latest policy to a file that runs without fastrnn."""

from pathlib import Path

import torch

from fastrnn._cli import folder, refusing
from fastrnn.skrl import export_policy


def run(path: Path, file: Path) -> int:
    with refusing():
        if file.exists():
            raise ValueError(f"{file} exists: remove it, or give another name")
        settings = folder.settings(path)
        agent, _ = folder.load(path, settings, torch.device("cpu"))
        export_policy(agent, file)
    appended = [name for name in ("action", "reward") if settings.own[f"previous_{name}"]]
    inputs = ", then the previous ".join(["the observation", *appended])
    print(f"saved {file}, whose first input is {inputs}")
    return 0
