"""YAML as people type it, and as they mistype it."""

import functools

import pytest
import torch
import yaml
from gymnasium import spaces
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.utils.runner.torch import Runner as StockRunner

from fastrnn.skrl import Runner, wrap_env
from tests.skrl.lab import CAMERA, example, lab, network, ppo, quiet, sac, td3, trains_every_weight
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


@functools.cache
def expected():
    """Not a module's fixture, which would run before the test's own set the number of threads."""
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
        ("KLAdaptiveLR", "kladaptivelr"),
        ("KLAdaptiveLR", "__import__('skrl').resources.schedulers.torch.KLAdaptiveLR"),
        ("rollouts: 4", "rollouts: 4\n  gae_lambda: 0.95"),
        ("seed: 7", "seed: 7\nx-size: &size 4\nrollouts: *size"),
        ("memory:\n  class: RandomMemory\n  memory_size: -1\n", ""),
        ("*trunk", "[{name: net, input: OBSERVATIONS, layers: [6, 5]}]"),
    ],
)
def test_another_spelling_gives_the_same_agent(old, new):
    torch.testing.assert_close(trained(old, new), expected(), rtol=0, atol=0)


def test_the_order_of_the_roles_does_not_matter():
    cfg = quiet(yaml.safe_load(TEXT), timesteps=4)
    cfg["models"] = dict(reversed(cfg["models"].items()))
    runner = Runner(lab(2), cfg)
    runner.run()
    torch.testing.assert_close(weights(runner.agent.policy), expected(), rtol=0, atol=0)


def test_a_name_that_looks_like_a_number_stays_text():
    assert runner_of().agent.experiment_dir.startswith("2024")


LAYER = "models.policy.network[0].layers[1]"
PREVIOUS_ACTION = ["models.policy.network[0].input", "wrap_env(env, previous_action=True)"]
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
        (
            "PPO",
            "AMP",
            ["agent.class", "'AMP'", "'PPO'", "'SAC_RNN'", "remove the recurrent layers"],
        ),
        ("PPO", "MAPPO", ["agent.class", "'MAPPO'", "'PPO'"]),
        ("rollouts: 4", "rollouts: 0", ["agent.rollouts", "1 or more"]),
        ("rollouts: 4", "sequence_length: 0", ["agent.sequence_length", "1 or more"]),
        ("rollouts: 4", "seq_len: 4", ["agent", "'seq_len'", "'sequence_length'"]),
        ("1.0e-03", "0,001", ["agent.learning_rate", "a number"]),
        ("directory", "folder", ["agent.experiment", "'folder'", "'directory'"]),
        ("memory_size: -1", "memory_size: 0", ["memory.memory_size", "-1"]),
        ("class: SequentialTrainer", "steps: 4", ["trainer", "'steps'", "'timesteps'"]),
        ("lstm: 256", "lstm128", [LAYER, "'lstm128'", "lstm: 256"]),
        ("lstm: 256", "lstm_128", [LAYER, "'lstm_128'", "lstm: 256"]),
        ("lstm: 256", "gru128", [LAYER, "'gru128'", "lstm: 256"]),
        ("lstm: 256", "ltsm128", [LAYER, "'ltsm128'", "lstm: 256"]),
        ("lstm: 256", "BiLSTM: 8", [LAYER, "did you mean 'lstm'"]),
        ("256", "1000000000", [f"{LAYER}.lstm", "at most 16,384"]),
        ("256", "[8, 1000]", [f"{LAYER}.lstm.num_layers", "at most 64"]),
        ("[6,", "[1e9,", ["layers[0]", "at most 65,536"]),
        ("[6,", "[layer_norm: 6,", ["layers[0].layer_norm", "alone"]),
        ("lstm: 256", "rnn: {hidden_size: 8, nonlinearity: elu}", ["rnn.nonlinearity", "'relu'"]),
        ("name: net", "name: net\n        num_layers: 2", ["network[0].type", "'gru'"]),
        ("[6,", "[conv2d: [2, 3],", ["models.policy", "Box("]),
        ("OBSERVATIONS", "cat(OBSERVATIONS)", ["models.policy", "NameError", "'cat'"]),
        ("OBSERVATIONS", "concatenate([OBSERVATIONS, ACTIONS])", PREVIOUS_ACTION),
        ("OBSERVATIONS", "OBSERVATIONS_ACTIONS", PREVIOUS_ACTION),
        ("output: ACTIONS", "output: ACTIONS.repeat(1, 2)", ["models.policy.output", "found 2"]),
        ("GaussianMixin", "GaussianMixin\n    reduction: add", ["models.policy", "'sum'"]),
        ("clip_log_std: False", "min_log_std: 3", ["models.policy.min_log_std", "max_log_std"]),
        ("DeterministicMixin", "GaussianMixin", ["models.value.class", "DeterministicMixin"]),
        ("rollouts: 4", "discount_factor: 99", ["agent.discount_factor", "at most 1,"]),
        ("rollouts: 4", "lambda: 95", ["agent.lambda", "at most 1,"]),
        ("rollouts: 4", "lambda: 0.9\n  gae_lambda: 0.8", ["agent.gae_lambda", "agent.lambda"]),
        ("rollouts: 4", "rollouts: 1e9", ["agent.rollouts", "at most 1,000,000"]),
        ("rollouts: 4", "ratio_clip: .nan", ["agent.ratio_clip", "found nan"]),
        ("rollouts: 4", "burn_in: 4", ["agent", "'burn_in'"]),
        ("rollouts: 4", "rewards_shaper: 0.1", ["agent.rewards_shaper", "rewards_shaper_scale"]),
        ("1.0e-03", "1e3", ["agent.learning_rate", "at most 1,"]),
        ("KLAdaptiveLR", "KLAdaptive", ["agent.learning_rate_scheduler", "mean 'KLAdaptiveLR'"]),
        ("kl_threshold", "threshold", ["agent.learning_rate_scheduler_kwargs", "'kl_threshold'"]),
        ('directory: "2024"', "experiment_name: 1", ["agent.experiment.experiment_name", "quotes"]),
        ("seed: 7", "Seed: 7", ["Seed", "write seed"]),
        ("memory:", "Memory:", ["Memory", "write memory"]),
        ("seed: 7", "seed: -1", ["seed", "0 or more"]),
        ("seed: 7", "sequence_length: 2", ["sequence_length", "under agent"]),
        ("seed: 7", "timesteps: 2", ["timesteps", "under trainer"]),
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
        (lambda cfg: cfg["memory"].update(memory_size=10**9), "memory_size: .*at most 250,000,000"),
        (lambda cfg: cfg["agent"].update(burn_in=-1), "agent.burn_in: .*0 or more"),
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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"exploration_noise_kwargs": {"mean": 0}}, "exploration_noise_kwargs.std: .*a number"),
        ({"exploration_noise": "Gauss"}, "agent.exploration_noise: .*'OrnsteinUhlenbeckNoise'"),
        ({"learning_rate": [0.1]}, "agent.learning_rate: expected one rate, or 2"),
        ({"exploration_noise": True}, "agent.exploration_noise: .*'GaussianNoise'"),
        ({"rewards_shaper_scale": float("inf")}, "agent.rewards_shaper_scale: .*at most"),
        ({"policy_delay": 0}, "agent.policy_delay: .*1 or more"),
    ],
)
def test_td3s_mistakes(change, message):
    with pytest.raises(ValueError, match=message):
        Runner(lab(), td3(**change))


def test_a_target_policy_has_the_policys_class():
    cfg = td3()
    cfg["models"]["target_policy"] = cfg["models"]["policy"] | {"class": "DeterministicMixin"}
    with pytest.raises(ValueError, match=r"target_policy\.class: expected SquashedDeterministic"):
        Runner(lab(), cfg)


@pytest.mark.parametrize(
    ("cfg", "actions", "message"),
    [
        (ppo(), spaces.Discrete(3), "policy.class: expected CategoricalMixin"),
        (ppo(), spaces.MultiDiscrete([2, 3]), "policy.class: expected MultiCategoricalMixin"),
        (ppo(policy="CategoricalMixin"), None, "policy.class: expected GaussianMixin"),
        (ppo(policy="DeterministicMixin"), None, "policy.class: expected GaussianMixin"),
        (sac(), spaces.Discrete(3), "agent.class: expected PPO"),
    ],
)
def test_a_policy_must_suit_the_actions(cfg, actions, message):
    with pytest.raises(ValueError, match=message):
        Runner(lab(actions=actions), cfg)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("concatenate([OBSERVATIONS, ACTIONS])", "previous_action=True"),
        pytest.param("STATES", "expected OBSERVATIONS", marks=needs_v2),
    ],
)
def test_a_missing_input_is_named_with_no_recurrent_layer_too(source, advice):
    with pytest.raises(ValueError, match=rf"models\.policy\.network\[0\]\.input: .*{advice}"):
        Runner(lab(), ppo(network("[4]", source)))


def test_the_previous_action_reaches_a_policy_as_the_error_advises():
    cfg = ppo(network("[gru: 4]"), timesteps=8, value_clip=0)
    runner = Runner(wrap_env(lab(), previous_action=True), cfg)
    assert runner.agent.policy.net_gru_0.input_size == 3 + 1
    assert trains_every_weight(runner)


def test_an_unknown_key_at_the_top_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="'num_envs' is ignored"):
        runner_of("seed: 7", "seed: 7\nnum_envs: 64")


@pytest.mark.parametrize(
    ("cfg", "key"),
    [
        (ppo(learning_rate=[0.1, 0.2]), "agent.learning_rate"),
        (td3(learning_rate=[0.1, 0.2, 0.3]), "agent.learning_rate"),
        (sac(learning_rate_scheduler="KLAdaptiveLR"), "agent.learning_rate_scheduler"),
        (sac(rewards_shaper=max, rewards_shaper_scale=2), "agent.rewards_shaper"),
        (ppo() | {"memory": {"replacement": True}}, "memory.replacement"),
        (
            ppo(learning_rate_scheduler_kwargs={"gamma": 0.9}),
            "agent.learning_rate_scheduler_kwargs",
        ),
        pytest.param(ppo(learning_starts=4), "agent.learning_starts", marks=needs_v2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no KL divergence")
def test_a_key_with_no_effect_is_refused_in_training_alone(cfg, key):
    runner = Runner(lab(), cfg)
    runner.run("eval")
    with pytest.raises(ValueError, match=f"^{key} would have no effect"):
        runner.run()


@pytest.mark.parametrize(
    ("key", "source"),
    [
        *[
            pytest.param("exploration_scheduler", source, marks=needs_v2)
            for source in ("1 -", "1 - step / timesteps", "1 / timestep", "linear", "'1'", "1, 2")
        ],
        ("learning_rate_scheduler", "StepLR("),
        ("state_preprocessor", "scaler()"),
    ],
)
def test_an_expression_that_fails_is_named(key, source):
    with pytest.raises(ValueError, match=f"^agent.{key}: expected"):
        Runner(lab(), td3(**{key: source, "random_timesteps": 0}))


@pytest.mark.parametrize(
    ("one", "other"),
    [({"value_clip": 0}, {"value_clip": 1e-4}), ({}, {"rewards_shaper": lambda r, *_: -r})],
)
def test_a_key_has_its_effect_under_either_version_of_skrl(one, other):
    runners = [Runner(lab(), ppo(**keys)) for keys in (one, other)]
    for runner in runners:
        torch.manual_seed(0)
        runner.run()
    assert not torch.equal(*(runner.agent.policy.value_layer.weight for runner in runners))


def test_components_are_found_in_any_case():
    agent = {"value_preprocessor": "runningstandardscaler", "learning_rate_scheduler": "steplr"}
    agent = Runner(lab(), ppo(**agent, learning_rate_scheduler_kwargs={"step_size": 3})).agent
    assert type(agent.checkpoint_modules["value_preprocessor"]) is RunningStandardScaler
    assert agent.scheduler.step_size == 3


def test_without_a_recurrent_layer_the_errors_are_skrls():
    errors = []
    for kind in (StockRunner, Runner):
        cfg = yaml.safe_load(TEXT.replace("lstm", "dense"))
        with pytest.raises(ValueError, match="dense") as error:
            kind(lab(), cfg)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("name", "timesteps"), [("ant", 16), ("camera", 64), ("sac", 65), ("td3", 66)]
)
def test_an_example_trains(name, timesteps):
    env = lab(2, observations=CAMERA if name == "camera" else None)
    cfg = example(name, timesteps)
    cfg["agent"] |= {"mini_batches": 2} if "mini_batches" in cfg["agent"] else {"batch_size": 4}
    assert trains_every_weight(Runner(env, cfg))


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_seed_fixes_the_random_steps_and_the_noise(name):
    results = []
    for _ in range(2):
        cfg = example(name, 8)
        cfg["agent"] |= {"sequence_length": 2, "burn_in": 0, "batch_size": 2}
        cfg["agent"] |= {"random_timesteps": 4, "learning_starts": 6}
        runner = Runner(lab(2), cfg)
        assert trains_every_weight(runner)
        results.append(weights(runner.agent.policy))
    torch.testing.assert_close(*results, rtol=0, atol=0)
