"""Exports through leapp in the steps of Isaac Lab's script: `python -m ...leapp_export FOLDER`."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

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

FORMATS = ("jit-trace", "jit-script", "pt2", "onnx-torchscript", "onnx-dynamo")


class Policy(NamedTuple):
    step: Callable  # (observations, states) -> (actions, states)
    zeros: list
    step_environment: Callable = lambda actions, states: states


def module():
    lstm, head = fastrnn.LSTM(3, 8, num_layers=2), nn.Linear(8, 2)

    def step(observations, states):
        out, states = lstm(observations.unsqueeze(0), as_hx(states))
        return head(out.squeeze(0)), parts(states)

    return Policy(step, [torch.zeros(2, 1, 8) for _ in "hc"])


def masked():
    gru, rnn = fastrnn.GRU(3, 8), fastrnn.RNN(8, 4, nonlinearity="relu")

    def step(observations, states):
        x = observations.unsqueeze(0)
        out, first = gru(x, states[0], reset=x[..., 0] > 5)
        out, second = rnn(out, states[1])
        return out.squeeze(0), [first, second]

    return Policy(step, [torch.zeros(1, 1, 8), torch.zeros(1, 1, 4)])


def agent():
    trained, env = Runner(lab.lab(), lab.ppo()), lab.lab(1)
    trained.run()
    agent = Runner(env, lab.ppo()).agent
    with tempfile.TemporaryDirectory() as folder:
        trained.agent.save(f"{folder}/agent.pt")
        agent.load(f"{folder}/agent.pt")
    agent.enable_training_mode(False, apply_to_models=True)
    env.reset()
    assert agent._rnn

    def step(observations, states):
        agent._rnn_initial_states["policy"] = list(states)
        outputs = agent.act(observations, env.state(), timestep=0, timesteps=0)[-1]
        agent._rnn_initial_states["policy"] = list(outputs["rnn"])
        return outputs["mean_actions"], outputs["rnn"]

    def step_environment(actions, states):
        env.step(torch.zeros(actions.shape))  # which resets the states of an episode that ends
        return agent._rnn_initial_states["policy"]

    return Policy(step, list(agent._rnn_initial_states["policy"]), step_environment)


POLICIES = {make.__name__: make for make in (module, masked, agent)}


@torch.inference_mode()
def play(policy):
    """Five observations, and the eager actions for them."""
    observations, states, log = 5 + torch.randn(5, 1, 3), policy.zeros, []
    observations[:, 0, 0] = torch.tensor([4.0, 4.5, 6.0, 4.0, 4.5])  # one reset for `masked`
    for each in observations:
        actions, states = policy.step(each, states)
        log.append(actions)
    return observations, torch.stack(log)


def export(policy, kind, folder):
    """Returns the description that leapp's runtime opens."""
    states = [state.clone() for state in policy.zeros]
    names = [f"state_{i}" for i in range(len(states))]
    leapp.start("graph", save_path=str(folder), max_cached_io=5)
    try:
        for each in 4 + torch.rand(5, 1, 3):
            with torch.inference_mode():
                observations = annotate.input_tensors("policy", {"obs": each})
                states = annotate.state_tensors("policy", dict(zip(names, states, strict=True)))
                actions, states = policy.step(observations, states)
                annotate.update_state("policy", dict(zip(names, states, strict=True)))
                annotate.output_tensors("policy", {"actions": actions}, export_with=kind)
                states = policy.step_environment(actions, states)
    finally:
        leapp.stop()
    leapp.compile_graph(visualize=False)
    return folder / "graph" / "graph.yaml"


if __name__ == "__main__":
    home, cases = Path(sys.argv[1]), {}
    for name, make in POLICIES.items():
        torch.manual_seed(0)
        policy = make()
        for kind in FORMATS:
            cases[str(export(policy, kind, home / name / kind))] = play(policy)
    torch.save(cases, home / "cases")
