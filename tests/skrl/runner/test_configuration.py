"""YAML as people type it, and as they mistype it."""

import pytest
import torch
import yaml
from skrl.utils.runner.torch import Runner as StockRunner

from fastrnn.skrl import Runner
from tests.skrl.lab import CAMERA, example, lab, quiet, sac, trains_every_weight
from tests.skrl.setups import weights
from tests.skrl.versions import needs_v2

TEXT = """
seed: 7
models:
  separate: False
  policy:
    class: GaussianMixin
    clip_log_std: False
    initial_log_std: 3.0
    network: &trunk
      - name: net
        input: OBSERVATIONS
        layers: [6, lstm: 256, 5]
        activations: elu
    output: ACTIONS
  value:
    class: DeterministicMixin
    network: *trunk
    output: ONE
memory:
  class: RandomMemory
  memory_size: -1
agent:
  class: PPO
  rollouts: 4
  learning_epochs: 2
  learning_rate: 1.0e-03
  learning_rate_scheduler: KLAdaptiveLR
  learning_rate_scheduler_kwargs:
    kl_threshold: 0.008
  experiment:
    directory: "2024"
trainer:
  class: SequentialTrainer
"""
# As in Isaac Lab's own configurations.
IDLE = """random_timesteps: 0
  learning_starts: 0
  state_preprocessor: null
  state_preprocessor_kwargs: null
  rewards_shaper_scale: null"""


def runner_of(old="", new=""):
    assert old in TEXT
    return Runner(lab(2), quiet(yaml.safe_load(TEXT.replace(old, new, 1)), timesteps=4))


def trained(*change):
    runner = runner_of(*change)
    runner.run()
    return weights(runner.agent.policy)


@pytest.fixture(scope="module")
def expected():
    return trained()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lstm", "LSTM"),
        ("256", '"256"'),
        ("256", "256.0"),
        ("256", "[256, 1]"),
        ("256", '{hidden_size: "256", num_layers: 1, bidirectional: false}'),
        ("[6,", '["6",'),
        ("[6,", "[Linear: 6,"),
        ("1.0e-03", "1e-3"),
        ("0.008", "8e-3"),
        ("rollouts: 4", 'rollouts: "4"\n  sequence_length: 4e0'),
        ("seed: 7", 'seed: "7"'),
        ("separate: False", 'separate: "false"'),
        ("clip_log_std: False", 'clip_log_std: "False"'),
        ("elu", "ELU"),
        ("elu", "[elu]"),
        ("elu", "[elu, null, elu]"),
        ("elu", "[elu, none, elu]"),
        ("PPO", "ppo_rnn"),
        ("OBSERVATIONS", "'torch.cat([x for x in OBSERVATIONS.split(1, 1)], 1)'"),
        ("rollouts: 4", f"rollouts: 4\n  {IDLE}"),
        ("GaussianMixin", "gaussianmixin"),
        ("memory_size: -1", "memory_size: 4"),
        ("*trunk", "[{name: net, input: OBSERVATIONS, layers: [6, 5]}]"),
    ],
)
def test_another_spelling_gives_the_same_agent(old, new, expected):
    torch.testing.assert_close(trained(old, new), expected, rtol=0, atol=0)


def test_the_order_of_the_roles_does_not_matter(expected):
    cfg = quiet(yaml.safe_load(TEXT), timesteps=4)
    cfg["models"] = dict(reversed(cfg["models"].items()))
    runner = Runner(lab(2), cfg)
    runner.run()
    torch.testing.assert_close(weights(runner.agent.policy), expected, rtol=0, atol=0)


def test_a_name_that_looks_like_a_number_stays_text():
    assert runner_of().agent.experiment_dir.startswith("2024")


LAYER = "models.policy.network[0].layers[1]"
OTHER = "[{name: net, input: OBSERVATIONS, layers: [gru: 4]}]"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("256", "{hidden: 256}", [f"{LAYER}.lstm", "'hidden'", "'hidden_size'", "'num_layers'"]),
        ("256", "{num_layers: 2}", [f"{LAYER}.lstm.hidden_size", "1 or more"]),
        ("256", "0", [f"{LAYER}.lstm", "1 or more", "found 0"]),
        ("256", "2.5", [f"{LAYER}.lstm", "whole number"]),
        ("256", "true", [f"{LAYER}.lstm", "whole number"]),
        ("256", "[256, 0]", [f"{LAYER}.lstm.num_layers", "1 or more"]),
        ("256", "{hidden_size: 8, bidirectional: true}", [f"{LAYER}.lstm.bidirectional", "False"]),
        ("256", "{hidden_size: 8, proj_size: 9}", [f"{LAYER}.lstm", "proj_size"]),
        ("256", "{hidden_size: 8, backend: gpu}", [f"{LAYER}.lstm", "'triton'"]),
        ("lstm: 256", "gru: {hidden_size: 8, proj_size: 2}", [f"{LAYER}.gru", "'proj_size'"]),
        ("lstm: 256", "lstm", [LAYER, "lstm: 256"]),
        ("lstm: 256", "lstm:256", [LAYER, "lstm: 256"]),
        ("lstm: 256", "{lstm: null, hidden_size: 8}", [LAYER, "one key"]),
        ("[6,", "[0,", ["layers[0]", "1 or more"]),
        ("[6,", "[conv2d: {out_channels: 0},", ["layers[0].conv2d.out_channels", "1 or more"]),
        ("[6,", "[dense: 6,", ["layers[0]", "'dense'", "'gru'"]),
        ("[6,", "[relu,", ["layers[0]", "'relu'", "flatten"]),
        ("elu", "gelu", ["network[0].activations", "'gelu'", "'tanh'"]),
        ("elu", "[elu, elu]", ["network[0].activations", "or 3"]),
        ("activations", "activation", ["network[0]", "'activation'", "'activations'"]),
        ("OBSERVATIONS", "OBSERVATION", ["network[0].input", "'OBSERVATION'", "OBSERVATIONS"]),
        ("OBSERVATIONS", "OBSERVATIONS.", ["network[0].input", "an expression"]),
        ("OBSERVATIONS", "net", ["network[0].input", "found 'net'"]),
        ("name: net", "name: my net", ["network[0].name", "identifier"]),
        ("output: ACTIONS", "output: actions", ["models.policy.output", "ACTIONS"]),
        ("clip_log_std", "clip_std", ["models.policy", "'clip_std'", "'clip_log_std'"]),
        ("GaussianMixin", "Gaussian", ["models.policy.class", "'CategoricalMixin'"]),
        ("GaussianMixin", "SquashedGaussianMixin", ["models.policy.class", "models.separate"]),
        ("  value:", "  critic:", ["models", "'critic'", "'value'"]),
        ("*trunk", OTHER, ["models.value.network", "models.separate"]),
        ("PPO", "AMP", ["agent.class", "'AMP'", "'PPO'", "'SAC_RNN'", "remove it"]),
        ("PPO", "MAPPO", ["agent.class", "'MAPPO'", "'PPO'"]),
        ("rollouts: 4", "rollouts: 0", ["agent.rollouts", "1 or more"]),
        ("rollouts: 4", "sequence_length: 0", ["agent.sequence_length", "1 or more"]),
        ("rollouts: 4", "seq_len: 4", ["agent", "'seq_len'", "'sequence_length'"]),
        ("1.0e-03", "0,001", ["agent.learning_rate", "a number"]),
        ("directory", "folder", ["agent.experiment", "'folder'", "'directory'"]),
        ("memory_size: -1", "memory_size: 0", ["memory.memory_size", "-1"]),
        ("class: SequentialTrainer", "steps: 4", ["trainer", "'steps'", "'timesteps'"]),
        pytest.param("OBSERVATIONS", "STATES", ["[0].input", "OBSERVATIONS"], marks=needs_v2),
    ],
)
def test_a_mistake_names_its_key_and_what_is_allowed(old, new, words):
    with pytest.raises(ValueError, match=r"^[\w.\[\]]+: ") as error:
        runner_of(old, new)
    assert [word for word in words if word not in str(error.value)] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cfg: cfg["models"].update(separate=False), "models.separate: expected True"),
        (lambda cfg: cfg["memory"].update(memory_size=-1), "memory.memory_size: .*1 or more"),
        (lambda cfg: cfg["models"]["policy"].update(action_limit=0), "action_limit: .*above 0"),
        (
            lambda cfg: cfg["models"]["critic_1"]["network"][0].update(
                input="concatenate([OBSERVATIONS, ACTIONS])"
            ),
            "critic_1 feeds .* into its recurrent layer",
        ),
    ],
)
def test_sacs_mistakes(change, message):
    cfg = sac()
    change(cfg)
    with pytest.raises(ValueError, match=message):
        Runner(lab(), cfg)


def test_without_a_recurrent_layer_the_errors_are_skrls():
    errors = []
    for kind in (StockRunner, Runner):
        cfg = yaml.safe_load(TEXT.replace("lstm", "dense"))
        with pytest.raises(ValueError, match="dense") as error:
            kind(lab(), cfg)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("name", "timesteps"), [("ant", 16), ("camera", 64), pytest.param("sac", 65, marks=needs_v2)]
)
def test_an_example_trains(name, timesteps):
    env = lab(2, observations=CAMERA if name == "camera" else None)
    assert trains_every_weight(Runner(env, example(name, timesteps)))
