from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from fastrnn import LRU, MinGRU
from fastrnn._cli import recipe
from tests.cli.runs import latest_agent, shortened

REAL, PIXELS = Box(-1, 1, (3,)), Box(0, 255, (8, 8, 3), np.uint8)
BRIEF = "--timesteps 2 --eval-episodes 0 --device cpu --out run"


@pytest.mark.parametrize(
    ("observations", "actions", "expected"),
    [
        (REAL, Box(-1, 1, (1,)), "ppo-one-action"),
        (REAL, REAL, "ppo-control"),
        (REAL, Discrete(2), "ppo-control"),
        (PIXELS, REAL, "ppo-control"),
        (Discrete(4), Box(-1, 1, ()), "ppo-one-action"),
        (Dict(x=REAL, action_mask=MultiBinary(2)), Discrete(2), "ppo-control"),
        (Dict(policy=REAL, critic=Discrete(3)), Discrete(2), "ppo-control"),
        (Discrete(4), Discrete(2), "ppo"),
        (PIXELS, Discrete(2), "ppo"),
        (Box(0, 1, (8, 8, 3)), Discrete(2), "ppo"),
        (Dict(x=REAL, card=Discrete(4)), Discrete(2), "ppo"),
    ],
)
def test_the_kinds_of_the_spaces_choose_ppos_recipe(observations, actions, expected):
    task = SimpleNamespace(observation_space=observations, action_space=actions)
    assert recipe.path_for("ppo", task).stem == expected
    assert recipe.path_for("td3", task).stem == "td3"


def layers_after(fastrnn, flags, kind):
    fastrnn(f"train {flags}")
    agent = latest_agent()
    found = [m for model in agent.models.values() for m in model.modules() if isinstance(m, kind)]
    assert len(found) == len(agent.models)
    return agent, found


@pytest.mark.parametrize("agent", ["ppo", "sac", "td3", "ddpg"])
def test_a_mingru_comes_as_a_stack_in_every_model(fastrnn, agent):
    _, layers = layers_after(fastrnn, f"--agent {agent} --cell mingru {BRIEF}", MinGRU)
    assert all(layer.num_layers > 1 for layer in layers)


@pytest.mark.parametrize(("flags", "length"), [("", 128), ("--set agent.sequence_length=8", 8)])
def test_an_lru_brings_long_sequences_unless_the_user_sets_them(fastrnn, flags, length):
    agent, _ = layers_after(fastrnn, f"--env FrozenLake-v1 --cell lru {flags} {BRIEF}", LRU)
    assert agent.policy.sequence_length == length


def test_a_users_configuration_keeps_its_sizes_under_another_cell(fastrnn):
    agent, layers = layers_after(fastrnn, f"{shortened('ppo')} --cell mingru {BRIEF}", MinGRU)
    assert (layers[0].num_layers, agent.policy.sequence_length) == (1, 2)
