"""What a task's observation holds decides the command's networks."""

import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from gymnasium import spaces

from fastrnn._cli import RECIPES, images, observations
from fastrnn._cli.settings import Settings
from fastrnn._rl.graphs.recording import Recording
from fastrnn.skrl import Runner, evaluate, wrap_env
from fastrnn.skrl._agents.common.packing import Packing
from fastrnn.skrl._models import calls, parts
from tests.cli.showing_tasks import Showing
from tests.cli.test_commands import CPU, shortened, stored
from tests.processes import ROOT
from tests.skrl.versions import OBSERVATIONS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
TASK = "tests.cli.showing_tasks:Showing{}-v0"


def train(fastrnn, recipe, kind, flags=""):
    return fastrnn(f"train {shortened(recipe)} --env {TASK.format(kind)} --timesteps 8 {flags}")


def mean_of(output):
    return float(re.search(r"mean: (\S+),", output)[1])


def untrained(task, recipe="ppo", changes=()):
    """The agent that the command would train on that environment, and the environments."""
    settings = Settings(RECIPES / f"{recipe}.yaml", [("x-fastrnn.env", task), *changes])
    settings.fit_to(gymnasium.make(task))
    env = settings.environments(2, CPU, seed=0)
    return settings.agent_for(env, timesteps=1), env


def return_of_the_file(path, env):
    """Plays an episode as a robot would, from the file's layout alone."""
    session = onnxruntime.InferenceSession(path)
    layout = json.loads(session.get_modelmeta().custom_metadata_map["layout"])
    names = [each.name for each in session.get_inputs()]
    states = {
        each.name: np.zeros((each.shape[0], 1, each.shape[2]), np.float32)
        for each in session.get_inputs()
        if len(each.shape) == 3
    }
    (seen, info), previous, total, over = env.reset(), {}, 0, False
    while not over:
        values = (seen if isinstance(seen, dict) else {"observation": seen}) | previous | info
        values |= {f"policy.{key}": value for key, value in values.get("policy", {}).items()}
        obs = np.zeros((1, session.get_inputs()[0].shape[1]), np.float32)
        for part in (part for part in layout if previous or "previous" not in part["name"]):
            value = np.ravel(values[part["name"]])
            if "one_hot" in part:
                entries = zip(value, part["one_hot"], part["start"], strict=True)
                value = np.concatenate([np.arange(n) + start == x for x, n, start in entries])
            obs[0, part["offset"] :][: part["size"]] = value
        inputs = {"obs": obs, **states}
        if "action_mask" in names:
            inputs["action_mask"] = np.float32([np.hstack(values["action_mask"])])
        actions, *following = session.run(None, inputs)
        seen, reward, _, over, info = env.step(actions.reshape(env.action_space.shape)[()])
        states, total = dict(zip(states, following, strict=True)), total + reward
        previous = {"previous_action": actions[0], "previous_reward": reward}
    return total


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("ppo", "MaskedRobot"),
        ("ppo", "Taxi"),
        ("sac", "Robot"),
        pytest.param("ppo", "MaskedCamera", marks=pytest.mark.slow),
        pytest.param("td3", "Robot", marks=pytest.mark.slow),
        pytest.param("ddpg", "Robot", marks=pytest.mark.slow),
    ],
)
def test_a_run_trains_resumes_evaluates_and_exports(fastrnn, recipe, kind):
    """The tasks assert that no action is masked."""
    output, first = train(fastrnn, recipe, kind), stored()["policy"]
    assert ("leaving out mission, which is text" in output) == ("Robot" in kind)
    assert any(weight.dim() == 4 for weight in first.values()) == (kind != "Taxi")
    output = fastrnn("train --resume run --timesteps 16 --device cpu")
    assert not any(map(torch.equal, first.values(), stored()["policy"].values()))
    assert mean_of(fastrnn("eval run --device cpu")) == mean_of(output)
    printed = fastrnn("export run policy.onnx")
    assert "critic" not in printed
    assert ("second input is action_mask" in printed) == (kind != "Robot")
    found = return_of_the_file("policy.onnx", Showing(kind))
    assert found == pytest.approx(mean_of(output), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(("recipe", "kind"), [("ppo", "MaskedRobot"), ("td3", "Robot")])
def test_a_run_repeats_from_its_configuration_with_pixels_stored_as_floats(
    fastrnn, monkeypatch, recipe, kind
):
    train(fastrnn, recipe, kind)
    pack = Packing.__init__

    def as_floats(self, space):
        pack(self, space)
        self.saves_memory = False

    monkeypatch.setattr(Packing, "__init__", as_floats)
    fastrnn("train --config run/config.yaml --device cpu --out again")
    first, second = (Path(run, "config.yaml").read_text() for run in ("run", "again"))
    assert yaml.safe_load(first) == yaml.safe_load(second)
    again = torch.load("again/agent.pt", weights_only=True)
    for role in ("policy", "value" if recipe == "ppo" else "critic_1"):
        torch.testing.assert_close(again[role], stored()[role], rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["ppo", "ddpg"])
def test_pixels_keep_their_dtype_and_only_critics_read_their_part(recipe):
    agent, env = untrained(TASK.format("Robot"), recipe)
    numbers = 3 + 2 + 2 + 2 + 1  # gear, joints, wind, and the previous action and reward
    table = agent.memory.tensors[OBSERVATIONS]
    assert table[0, 0].nbytes == 7 * 6 * 3 + 16 * 16 * 2 + 4 * numbers

    for role, model in agent.models.items():
        seen = env.reset()[0].clone().requires_grad_()
        torch.nn.init.ones_(model.net_container[-1].weight)  # a value's starts at zero
        inputs = calls.zero_inputs(model, 2) | {OBSERVATIONS: seen}
        inputs["rnn"] = calls.zero_states(model, 2)
        model.requires_grad_().compute(inputs, role)[0].sum().backward()
        found = zip(
            sorted(env.observation_space), parts.columns(env.observation_space), strict=True
        )
        unread = {name for name, (_, where) in found if not seen.grad[:, where].any()}
        assert unread == ({"critic_image", "critic_vector"} if "policy" in role else set())


@pytest.mark.parametrize("kind", ["Camera", "Robot"])
def test_a_cameras_value_starts_at_zero_whether_shared_or_not(kind):
    agent, env = untrained(TASK.format(kind))
    assert (agent.policy is agent.value) == (kind == "Camera")
    inputs, states = {OBSERVATIONS: env.reset()[0]}, calls.zero_states(agent.value, 2)
    assert not calls.act(agent.value, inputs, "value", states)[0].any()
    assert agent.policy.compute(inputs | {"rnn": states}, "policy")[0].all()


@pytest.mark.parametrize("logits", [True, False])
def test_a_masked_policy_is_the_softmax_of_the_allowed_choices(logits):
    policy = {"class": "MultiCategoricalMixin", "unnormalized_log_prob": logits}
    policy["output"] = "ACTIONS" if logits else "softplus(ACTIONS)"
    policy["network"] = [{"name": "net", "input": "OBSERVATIONS", "layers": [{"gru": 4}]}]
    agent, env = untrained(TASK.format("MaskedRobot"), changes=[("models.policy", policy)])
    model, seen = agent.policy, env.reset()[0].clone()
    seen[:, :7] = torch.tensor([[1, 0, 1, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0, 0]])
    scores = []
    model.net_container.register_forward_hook(lambda *call: scores.append(call[-1].double()))
    inputs = agent._inputs({OBSERVATIONS: seen})
    taken = {"taken_actions": torch.tensor([[2, 1], [1, 3]])}
    _, outputs = calls.act(model, inputs | taken, "policy", calls.zero_states(model, 2))

    first = (scores[0] if logits else torch.nn.functional.softplus(scores[0]).log())[0]
    logs = first[[0, 2]].log_softmax(0), first[[4, 5]].log_softmax(0)
    assert outputs["log_prob"][0].item() == pytest.approx((logs[0][1] + logs[1][0]).item())
    entropy = model.get_entropy(role="policy")
    assert entropy[0].item() == pytest.approx(-sum(x @ x.exp() for x in logs).item(), abs=1e-4)
    # The second row leaves no choice in one entry, and forbids all of the other.
    (outputs["log_prob"] + entropy).sum().backward()
    bias = model.net_container[-1].bias.grad
    assert bias[[0, 2, 4, 5]].abs().min() > 1e-3
    assert bias[[1, 3, 6]].abs().max() < 1e-6

    drawn = torch.cat([model.random_act(inputs, role="policy")[0][:1] for _ in range(60)])
    assert [set(column.tolist()) for column in drawn.T] == [{0, 2}, {1, 2}]


def test_the_loss_leaves_a_choice_that_is_never_allowed_alone(fastrnn):
    train(fastrnn, "ppo", "Taxi")
    before, after = (stored(name)["policy"] for name in ("checkpoints/agent_8.pt", "agent.pt"))
    head = next(name for name, x in after.items() if x.shape == (4,))
    assert (before[head] != after[head]).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("space", "channels_first"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), (3, 7, 7)),
        (spaces.Box(0, 255, (210, 160, 3), np.uint8), (3, 210, 160)),
        (spaces.Box(0, 1, (4, 33, 33)), (4, 33, 33)),
        (spaces.Box(0, 1, (1, 9, 12)), (1, 9, 12)),
        (spaces.Box(0, 1, (8, 8, 111), bool), (111, 8, 8)),
        (spaces.Box(0, 255, (9, 12), np.uint8), (1, 9, 12)),
        (spaces.Box(0, np.inf, (16, 20)), (1, 16, 20)),
        (spaces.Box(-np.inf, np.inf, (32, 40)), (1, 32, 40)),
        (spaces.Box(0, 255, (4, 12, 10, 3), np.uint8), (12, 12, 10)),
        (spaces.Box(0, 255, (2, 3, 12, 10), np.uint8), (6, 12, 10)),
        (spaces.Box(-np.inf, np.inf, (16, 17)), None),  # a stack of vectors
        (spaces.Box(-1, 1, (5, 5)), None),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), None),
        (spaces.Box(0, 255, (128,), np.uint8), None),
    ],
)
def test_which_boxes_are_images(space, channels_first):
    assert images.is_image(space) == bool(channels_first)
    if channels_first:
        space.seed(0)
        first, rest, *_ = images.encoder("image", "x", space, example := space.sample())
        x = eval(first["input"], {"x": torch.tensor(example[None]).float()})
        assert x.shape[1:] == channels_first
        assert x.abs().max().item() == pytest.approx(1, abs=0.05)
        for layer in first["layers"] + rest["layers"][:-3]:
            x = torch.nn.Conv2d(x.shape[1], **layer["conv2d"])(x)
        assert 2 <= max(x.shape[2:]) <= 4


def test_codes_are_scaled_by_their_own_size_and_not_by_their_dtypes():
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    for largest, divisor in ((6, 6), (0, 255), (40, 255)):
        example = np.full(space.shape, largest, np.uint8)
        assert images.encoder("image", "x", space, example)[0]["input"].endswith(f"/ {divisor}")
    space = spaces.Box(0, np.finfo(np.float32).max, (7, 7, 3))
    assert images.encoder("image", "x", space, np.zeros(space.shape))[0]["input"].endswith("/ 1")


def test_pixels_of_another_dtype_are_taken_only_if_they_fit():
    def first(value):
        env = gymnasium.wrappers.TransformObservation(
            Showing("Camera"), lambda pixels: np.full(pixels.shape, value), None
        )
        return observations.in_form(env, "grouped", "ignore").reset()[0]["image"]

    assert (first(200).dtype, first(200).min()) == (np.uint8, 200)
    with pytest.raises(ValueError, match="expected observation to fit its space"):
        first(0.5)


CONVOLVED = {"layers": [{"conv2d": [2, 3]}, "flatten", {"gru": 4}], "activations": "relu"}
BARE_CAMERA = [{"name": "net", "input": "permute(OBSERVATIONS, (0, 3, 1, 2))"} | CONVOLVED]
ONE_HOT = "one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)"


def test_a_runners_camera_configuration_trains_the_runners_model(fastrnn):
    cfg = yaml.safe_load((ROOT / "examples/isaac_lab/camera.yaml").read_text())
    cfg["agent"] |= {"rollouts": 4, "sequence_length": 2, "learning_epochs": 1, "mini_batches": 1}
    cfg["agent"]["observation_preprocessor"] = "RunningStandardScaler"
    Path("camera.yaml").write_text(yaml.safe_dump(cfg))
    flags = "--timesteps 4 --num-envs 2 --device cpu --out run"
    output = fastrnn(f"train --config camera.yaml --env {TASK.format('Lab')} {flags}")

    cfg["agent"]["experiment"] = {"write_interval": 0, "checkpoint_interval": 0}
    cfg["trainer"]["close_environment_at_exit"] = False
    (vector := gymnasium.make_vec(TASK.format("Lab"), 2, "sync")).device = CPU
    agent = Runner(env := wrap_env(vector, verbose=False), cfg).agent
    agent.load("run/agent.pt")
    assert evaluate(agent, env, 2).mean().item() == pytest.approx(mean_of(output), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "network", "layout"),
    [
        ("Camera", BARE_CAMERA, ["observation"]),
        ("MaskedCamera", BARE_CAMERA, ["observation"]),
        ("Taxi", [{"name": "net", "input": ONE_HOT, "layers": [4]}], ["observation"]),
        (
            "Taxi",
            [{"name": "net", "input": "OBSERVATIONS[:, :5]", "layers": [4]}],
            ["previous_action", "previous_reward", "observation"],
        ),
    ],
)
def test_a_recipe_with_the_users_own_network(fastrnn, kind, network, layout):
    flags = shortened("ppo")
    cfg = yaml.safe_load(Path("mine.yaml").read_text())
    cfg["models"]["policy"]["network"] = cfg["models"]["value"]["network"] = network
    cfg["agent"].pop("observation_preprocessor")
    Path("mine.yaml").write_text(yaml.safe_dump(cfg))
    output = fastrnn(f"train {flags} --env {TASK.format(kind)} --timesteps 4")
    assert ("leaving out previous_action" in output) == (len(layout) == 1)
    assert "convolutions" not in output
    printed = fastrnn("export run policy.onnx")
    assert re.findall(r"^ +\d+ +\d+ +(\w+)", printed, re.MULTILINE) == layout
    assert return_of_the_file("policy.onnx", Showing(kind)) == pytest.approx(mean_of(output))


@pytest.mark.parametrize("mask", [[1, 0], [1, -1, 0], [1, np.nan, 0], ["a", "b", "c"], {"a": 1}])
def test_a_mask_that_does_not_fit_the_actions_is_refused(mask):
    with pytest.raises(ValueError, match="expected an action_mask of 3 zeros and ones"):
        observations.flat_mask(mask, 3)


def test_a_mask_can_be_ignored_and_an_image_left_flat():
    flat = [("x-fastrnn.observations", "flat")]
    with pytest.raises(ValueError, match="no place for the task's action_mask"):
        untrained(TASK.format("MaskedCamera"), changes=flat)
    ignored = [*flat, ("x-fastrnn.action_mask", "ignore")]
    _, env = untrained(TASK.format("MaskedCamera"), changes=ignored)
    assert env.observation_space.shape == (7 * 6 * 3 + 7 + 1,)


@pytest.mark.device
@pytest.mark.gpu
@pytest.mark.filterwarnings("error:(fastrnn |.*CUDA graph|.*AccumulateGrad)")
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [("ppo", "MaskedRobot"), pytest.param("sac", "Robot", marks=pytest.mark.slow)],
)
def test_on_a_gpu_with_no_graph_refused(fastrnn, monkeypatch, recipe, kind):
    replayed, replay = set(), Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replayed.add(id(self)) or replay(self))
    output = train(fastrnn, recipe, kind, "--device cuda --timesteps 24")
    assert len(replayed) >= 3  # acting, the statistics and the update
    fastrnn("export run policy.onnx")
    found = return_of_the_file("policy.onnx", Showing(kind))
    assert found == pytest.approx(mean_of(output), rel=0.02, abs=0.02)
