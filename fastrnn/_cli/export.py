"""`fastrnn export`: writes a run's policy to a file that runs without fastrnn."""

from pathlib import Path

import torch

from fastrnn._cli import folder, refusing
from fastrnn.skrl import export_policy
from fastrnn.skrl._models.parts import mask_columns
from fastrnn.skrl._runner.layout import layout


def run(path: Path, checkpoint: str, file: Path, rows: int | None) -> int:
    with refusing():
        if file.exists():
            raise ValueError(f"{file} exists: remove it, or give another name")
        agent = folder.load(path, folder.settings(path), torch.device("cpu"), checkpoint)
        export_policy(agent, file, rows)
    print(f"saved {file}, whose first input has this layout:\noffset  size  part")
    for part in layout(agent.policy.observation_space):
        encoding = f" (one-hot of {part['one_hot']} values)" if "one_hot" in part else ""
        print(f"{part['offset']:>6}  {part['size']:>4}  {part['name']}{encoding}")
    if mask := mask_columns(agent.policy.observation_space):
        print(f"its second input is action_mask, with {mask.stop - mask.start} columns")
    return 0
