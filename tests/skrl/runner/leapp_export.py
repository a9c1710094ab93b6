"""Exports through leapp in the steps of Isaac Lab's script: `python -m ...leapp_export FOLDER`."""

import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    torch.jit._state.disable()  # as that script does, before any other import

import leapp
from leapp import annotate
from torch import nn

import fastrnn
from fastrnn.skrl import Runner
from tests.oracle import as_hx, parts
from tests.skrl import lab
from tests.skrl.versions import act, evaluating

FORMATS = ("jit-trace", "jit-script", "pt2", "onnx-torchscript", "onnx-dynamo")


def module():
    """Each of these returns a step, `(observations, states) -> (actions, states)`, and zeros."""
    lstm, head = fastrnn.LSTM(3, 8, num_layers=2), nn.Linear(8, 2)

    def step(observations, states):
        out, states = lstm(observations.unsqueeze(0), as_hx(states))
        return head(out.squeeze(0)), parts(states)

    return step, [torch.zeros(2, 1, 8) for _ in "hc"]


def masked():
    gru, rnn = fastrnn.GRU(3, 8), fastrnn.RNN(8, 4, nonlinearity="relu")

    def step(observations, states):
        x = observations.unsqueeze(0)
        out, first = gru(x, states[0], reset=x[..., 0] > 5)
        out, second = rnn(out, states[1])
        return out.squeeze(0), [first, second]

    return step, [torch.zeros(1, 1, 8), torch.zeros(1, 1, 4)]


def agent():
    trained = Runner(lab.lab(), lab.ppo())
    trained.run()
    agent = Runner(lab.lab(1), lab.ppo()).agent
    for name, part in agent.checkpoint_modules.items():
        if isinstance(part, nn.Module):
            part.load_state_dict(trained.agent.checkpoint_modules[name].state_dict())
    evaluating(agent)
    assert agent._rnn

    def step(observations, states):
        agent._rnn_initial_states["policy"] = list(states)
        outputs = act(agent, observations)[1]
        return outputs["mean_actions"], outputs["rnn"]

    return step, list(agent._rnn_initial_states["policy"])


POLICIES = {make.__name__: make for make in (module, masked, agent)}


@torch.inference_mode()
def play(step, states):
    """Five observations, and the eager actions for them."""
    observations, log = 5 + torch.randn(5, 1, 3), []
    observations[:, 0, 0] = torch.tensor([4.0, 4.5, 6.0, 4.0, 4.5])  # one reset for `masked`
    for each in observations:
        actions, states = step(each, states)
        log.append(actions)
    return observations, torch.stack(log)


def export(step, states, kind, folder):
    """Returns the description that leapp's runtime opens."""
    names = [f"state_{i}" for i in range(len(states))]
    states = [state.clone() for state in states]
    leapp.start("graph", save_path=str(folder), max_cached_io=2)
    try:
        for each in 4 + torch.rand(2, 1, 3):
            with torch.inference_mode():
                observations = annotate.input_tensors("policy", {"obs": each})
                states = annotate.state_tensors("policy", dict(zip(names, states, strict=True)))
                actions, states = step(observations, states)
                annotate.update_state("policy", dict(zip(names, states, strict=True)))
                annotate.output_tensors("policy", {"actions": actions}, export_with=kind)
    finally:
        leapp.stop()
    leapp.compile_graph(visualize=False)
    return folder / "graph" / "graph.yaml"


if __name__ == "__main__":
    home, cases = Path(sys.argv[1]), {}
    for name, make in POLICIES.items():
        torch.manual_seed(0)
        step, zeros = make()
        for kind in FORMATS:
            cases[str(export(step, zeros, kind, home / name / kind))] = play(step, zeros)
    torch.save(cases, home / "cases")
