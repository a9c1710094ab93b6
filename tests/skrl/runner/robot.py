"""Runs exported policies where fastrnn and skrl cannot be imported: `python robot.py FOLDER`.

Beside each file lie the observations and episode ends to play, and the sizes of its states.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch

sys.modules["fastrnn"] = sys.modules["skrl"] = None
torch.set_num_threads(1)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1


def load(path):
    if path.suffix == ".pt":
        module = torch.jit.load(path)
        return lambda *inputs: [x.numpy() for x in module(*map(torch.from_numpy, inputs))]
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


for path in [*Path(sys.argv[1]).glob("*/policy.pt"), *Path(sys.argv[1]).glob("*/policy.onnx")]:
    policy, given, results = load(path), np.load(path.with_name("given.npz")), {}
    for rows in (1, given["done"].shape[1]):
        states = [np.zeros((layers, rows, size), np.float32) for layers, _, size in given["sizes"]]
        log = []
        for observations, done in zip(given["observations"], given["done"], strict=True):
            actions, *states = policy(observations[:rows], *states)
            states = [np.where(done[:rows], np.float32(0), state) for state in states]
            log.append(actions)
        results[str(rows)] = np.stack(log)
    np.savez(f"{path}.npz", **results)
