"""Checks a recurrent configuration, and puts it in the form that skrl's Runner takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from skrl.memories.torch import RandomMemory

from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.runner import defaults, rename_old_keys
from fastrnn.skrl._runner import generated as _generated
from fastrnn.skrl._runner import networks as _networks
from fastrnn.skrl._runner import options as _options
from fastrnn.skrl._runner.options import choice, options, refusal, section

_AGENTS = ("PPO", "PPO_RNN", "SAC", "SAC_RNN")
_ROLES = {
    "PPO": ("policy", "value"),
    "SAC": ("policy", "critic_1", "critic_2", "target_critic_1", "target_critic_2"),
}
_SAC_SEQUENCE_LENGTH = 16
# The Runner gives these arguments itself.
_SUPPLIED = ("observation_space", "state_space", "action_space", "device", "return_source")


class Configuration(NamedTuple):
    for_skrl: dict[str, Any]
    sequence_length: int
    keywords: dict[str, Any]  # of the agent's constructor


def is_recurrent(cfg: Mapping[str, Any]) -> bool:
    agent = cfg.get("agent")
    named = isinstance(agent, Mapping) and str(agent.get("class")).upper() in ("PPO_RNN", "SAC_RNN")
    return named or _networks.mentions_a_cell(cfg.get("models"))


def read(runner: Any, env: Any, cfg: Mapping[str, Any]) -> Configuration:
    found = _options.typed(cfg)
    agent = section("agent", found.get("agent"))
    kind = choice("agent.class", agent.get("class"), _AGENTS, " with a recurrent layer")
    kind = kind.removesuffix("_RNN")

    keywords: dict[str, Any] = {"cuda_graph": "auto"}
    if kind == "SAC":
        keywords["time_limit_bootstrap"] = api.SAC_BOOTSTRAPS_AT_TIME_LIMITS
    if agent.get("rewards_shaper_scale", 1) is None:
        del agent["rewards_shaper_scale"]
    extra = {"class": None, "sequence_length": None, "rewards_shaper_scale": 1.0}
    allowed: dict[str, Any] = defaults(kind) | keywords | extra
    agent = options("agent", rename_old_keys(runner, agent | {"class": kind}), allowed)
    if "experiment" in agent:
        section("agent.experiment", agent["experiment"], allowed["experiment"])
    rollouts = agent.setdefault("rollouts", allowed["rollouts"]) if kind == "PPO" else None
    length = agent.pop("sequence_length", rollouts or _SAC_SEQUENCE_LENGTH)
    keywords = {key: agent.pop(key) for key in keywords if key in agent}

    found |= {"agent": agent, "models": _models(found.get("models"), kind, env)}
    if "memory" in found:
        found["memory"] = _memory(found["memory"], rollouts)
    allowed = defaults("SequentialTrainer") | {"class": None, "disable_progressbar": None}
    found["trainer"] = options("trainer", found.get("trainer"), allowed)
    return Configuration(found, length, keywords)


def _memory(memory: Any, rollouts: int | None) -> dict[str, Any]:
    allowed = _arguments(RandomMemory, without=("num_envs", "device"))
    found = options("memory", memory, allowed)
    given = found.get("memory_size")
    if rollouts and given not in (-1, rollouts):
        raise refusal("memory.memory_size", f"-1, or agent.rollouts, {rollouts}", given)
    return found | {"memory_size": rollouts or _options.size("memory.memory_size", given)}


def _models(models: Any, kind: str, env: Any) -> dict[str, Any]:
    roles = _ROLES[kind]
    models = options("models", models, dict.fromkeys(roles) | {"separate": True})
    separate = models.get("separate", True)
    if kind == "SAC" and not separate:
        raise refusal("models.separate", "True for SAC", False)
    # In the order of the roles, since skrl shares the first one's network.
    roles = tuple(role for role in roles if role in models or role == "policy" or not separate)
    found = {role: _model(f"models.{role}", models.get(role)) for role in roles}
    if not separate:
        _share(found["policy"], found["value"])
    if api.OBSERVATIONS != "states" and env.state_space is None:
        for role, model in found.items():
            _check_reads_no_state(f"models.{role}.network", model["network"])
    return {"separate": separate, **found}


def _model(where: str, model: Any) -> dict[str, Any]:
    kind = choice(f"{where}.class", section(where, model).get("class"), _generated.CLASSES)
    allowed = _arguments(_generated.CLASSES[kind], without=_SUPPLIED)
    if kind == _generated.SQUASHED:
        allowed["action_limit"] = _generated.ACTION_LIMIT
    model = options(where, model, allowed)
    if not model.get("action_limit", 1) > 0:
        raise refusal(f"{where}.action_limit", "a number above 0", model["action_limit"])
    network = _networks.read(f"{where}.network", model.get("network"))
    names = [container["name"] for container in network]
    output = _networks.expression(f"{where}.output", model.get("output"), names)
    return {**model, "class": kind, "network": network, "output": output}


def _share(policy: dict[str, Any], value: dict[str, Any]) -> None:
    """As in skrl, the value's own network is not built. That must not hide a recurrent layer."""
    advice = "or set models.separate to True"
    if policy["class"] == _generated.SQUASHED:
        expected = "GaussianMixin in a shared model"
        raise refusal("models.policy.class", expected, policy["class"], f"change it, {advice}")
    if _networks.mentions_a_cell(value["network"]) and value["network"] != policy["network"]:
        raise ValueError(
            "models.value.network: expected the same as models.policy.network, which a shared "
            f"model uses for both, found another with a recurrent layer: make them equal, {advice}"
        )
    value["network"] = policy["network"]


def _check_reads_no_state(where: str, network: _networks.Network) -> None:
    for i, container in enumerate(network):
        if "STATES" in (source := container["input"]):
            reason = "since skrl 2, STATES is the privileged state, which this environment lacks"
            raise refusal(f"{where}[{i}].input", "OBSERVATIONS", source, reason)


def _arguments(function: Callable[..., Any], without: tuple[str, ...]) -> dict[str, Any]:
    """The options of a section whose `class` is `function`, with their defaults."""
    return {"class": None} | {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if name not in without and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
