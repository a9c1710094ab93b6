"""Checks the `models` section: its roles, their classes, and what they read."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import spaces

from fastrnn.skrl._compat import api
from fastrnn.skrl._models.actions import ActionScale, with_limit
from fastrnn.skrl._runner import instantiators, networks, values
from fastrnn.skrl._runner.agents import AGENTS
from fastrnn.skrl._runner.values import invalid

# The Runner gives these arguments itself.
_SUPPLIED = ("observation_space", "state_space", "action_space", "device", "return_source")
_READS_ACTIONS = re.compile(r"\b((OBSERVATIONS_|STATES_)?ACTIONS|taken_actions)\b")
SCALE_ACTIONS = "scale_actions"
_SEPARATE = "or set models.separate to True"


def words(section: Any) -> Iterator[str]:
    """Yields in lower case the classes, layers and activations of an unchecked section."""
    for _, model, container in _containers(section):
        named = [model.get("class"), container.get("type"), *_as_list(container.get("activations"))]
        for layer in _as_list(container.get("layers")):
            named += layer if isinstance(layer, Mapping) else [layer]
        yield from (word.strip().lower() for word in named if isinstance(word, str))


def need_our_agent(section: Any) -> bool:
    """Tells whether the section has `scale_actions` or a recurrent layer, even a misspelt one."""
    recurrent = any(values.closest(word, networks.RECURRENT_LAYERS) for word in words(section))
    return recurrent or (isinstance(section, Mapping) and SCALE_ACTIONS in section)


def are_beyond_skrl(section: Any) -> bool:
    """Tells whether skrl lacks a part of the models, or would take a typo for a flatten."""
    ours = {networks.LAYER_NORM, "silu", *map(str.lower, instantiators.OWN_KEYS)}
    layers = [x for *_, each in _containers(section) for x in _as_list(each.get("layers"))]
    bare = {layer.strip().lower() for layer in layers if isinstance(layer, str)}
    zeroed = any(instantiators.STARTS_AT_ZERO in model for _, model, _ in _containers(section))
    return bool(zeroed or bare - {"flatten"} or ours & {*words(section)})


def check_inputs(section: Any, env: Any) -> None:
    """Refuses an input that a model is never given. skrl would fail without naming it."""
    for (role, i), _, container in _containers(section):
        if role != "policy" and "policy" in section and not section.get("separate", True):
            continue  # a shared model builds only the policy's network
        where, source = f"models.{role}.network[{i}].input", str(container.get("input"))
        if role in ("policy", "target_policy", "value") and _READS_ACTIONS.search(source):
            advice = (
                f"the {role} runs before the step's action is chosen. For the previous action, "
                "read OBSERVATIONS from fastrnn.skrl.wrap_env(env, previous_action=True)"
            )
            raise invalid(where, "an input without ACTIONS", source, advice)
        if api.OBSERVATIONS != "states" and "STATES" in source and env.state_space is None:
            reason = "since skrl 2, STATES is the privileged state, which this environment lacks"
            raise invalid(where, "OBSERVATIONS", source, reason)


def read(section: Any) -> dict[str, Any]:
    """Checks the models of any of skrl's agents, whatever its roles."""
    given = dict(values.mapping("models", section))
    separate = values.read("models.separate", given.pop("separate", True), True)
    models = {role: _model(role, model) for role, model in given.items()}
    if not separate and len(models) == 2:
        _share(*models.values())
    return {"separate": separate, **models}


def read_for(agent: str, section: Any, env: Any) -> dict[str, Any]:
    """Checks the models of one of our agents. The policy alone is enough to play."""
    roles = AGENTS[agent].roles
    given = values.mapping("models", section, (*roles, "separate", SCALE_ACTIONS))
    separate = values.read("models.separate", given.get("separate", True), True)
    if not separate and len(roles) != 2:
        raise invalid("models.separate", f"True for {agent}", False)
    # In the order of the roles, since skrl shares the first one's network.
    needed = [role for role in roles if role in given or role == "policy" or not separate]
    models = read({"separate": separate} | {role: given.get(role) for role in needed})
    for role in needed:
        if role == "policy":
            allowed, context = _policy_classes(agent, env.action_space), f"for {env.action_space}"
        elif role == "target_policy":
            allowed, context = [models["policy"]["class"]], "like the policy"
        else:
            allowed, context = ["DeterministicMixin"], f"for a {role}"
        if models[role]["class"] not in allowed:
            expected = f"{' or '.join(allowed)} under {agent}, {context}"
            raise invalid(f"models.{role}.class", expected, models[role]["class"])
    return models


def action_scale(
    section: Mapping[str, Any], policy: dict[str, Any], env: Any
) -> ActionScale | None:
    """Returns the networks' units of action under `scale_actions`. `policy` comes from `read`."""
    space = env.action_space
    scaled = values.read(f"models.{SCALE_ACTIONS}", section.get(SCALE_ACTIONS, False), False)
    if not isinstance(space, spaces.Box):
        return None
    if policy["class"] in instantiators.OWN_KEYS and not space.is_bounded():
        if "action_limit" in policy:
            space = with_limit(space, policy["action_limit"])
        elif scaled:
            raise ValueError(
                f"models.policy.action_limit: expected the size of the largest action, since a "
                f"squashed policy needs bounds and the actions {space} lack some, found none: add "
                "it to the configuration, give the task bounds, or use PPO"
            )
        else:
            message = (
                f"the policy keeps the actions {space} within 1 of 0, unless it has an action_limit"
            )
            logging.getLogger("fastrnn").warning(message)
    return ActionScale(space, env.device) if scaled else None


def _policy_classes(agent: str, space: Any) -> list[str]:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        if not AGENTS[agent].on_policy:
            raise invalid("agent.class", f"PPO for the discrete actions {space}", agent)
        single = ["CategoricalMixin"] if space.shape in ((), (1,)) else []
        return single + (["MultiCategoricalMixin"] if space.shape else [])
    kinds = ("Gaussian",) if AGENTS[agent].on_policy else ("Gaussian", "Deterministic")
    return [name for name in instantiators.CLASSES if any(kind in name for kind in kinds)]


def _containers(section: Any) -> Iterator[tuple[tuple[str, int], Any, Any]]:
    """Yields `((role, index), model, container)` for each container of an unchecked section."""
    for role, model in section.items() if isinstance(section, Mapping) else ():
        for i, container in enumerate(
            _as_list(model.get("network")) if isinstance(model, Mapping) else ()
        ):
            if isinstance(container, Mapping):
                yield (role, i), model, container


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _model(role: str, model: Any) -> dict[str, Any]:
    where = f"models.{role}"
    given = values.mapping(where, model).get("class")
    kind = values.choice(f"{where}.class", given, instantiators.CLASSES)
    defaults = values.keywords(instantiators.CLASSES[kind], without=_SUPPLIED)
    defaults |= {"class": None} | instantiators.OWN_KEYS.get(kind, {})
    defaults |= {instantiators.STARTS_AT_ZERO: False} if role == "value" else {}
    model = values.section(where, model, defaults)
    network = networks.read(f"{where}.network", model.get("network"))
    names = [container["name"] for container in network]
    output = networks.expression(f"{where}.output", model.get("output"), names)

    keys = defaults | model
    if not keys.get("action_limit", 1) > 0:
        raise invalid(f"{where}.action_limit", "a number above 0", keys["action_limit"])
    if keys.get("clip_log_std") and keys["min_log_std"] > keys["max_log_std"]:
        expected = f"at most max_log_std, {keys['max_log_std']}"
        raise invalid(f"{where}.min_log_std", expected, keys["min_log_std"])
    if keys.get(instantiators.STARTS_AT_ZERO) and output != "ONE":
        raise invalid(
            f"{where}.{instantiators.STARTS_AT_ZERO}", "False, unless output is ONE", True
        )
    if keys.get("state_dependent_std") and (output != "ACTIONS" or keys["fixed_log_std"]):
        expected = "False, unless output is ACTIONS and fixed_log_std is False"
        raise invalid(f"{where}.state_dependent_std", expected, True)
    return {**model, "role": role, "class": kind, "network": network, "output": output}


def _share(first: dict[str, Any], second: dict[str, Any]) -> None:
    """Gives both models the first one's network, as skrl does.

    It refuses if that would drop a recurrent layer of the second.
    """
    if first["class"] in instantiators.OWN_KEYS:
        expected = f"{first['class'].removeprefix('Squashed')} in a shared model"
        where, advice = f"models.{first['role']}.class", f"change it, {_SEPARATE}"
        raise invalid(where, expected, first["class"], advice)
    built, ignored = first["network"], second["network"]
    if need_our_agent({"second": second}) and ignored != built:
        where, used = (f"models.{model['role']}.network" for model in (second, first))
        if [each["layers"] for each in ignored] != [each["layers"] for each in built]:
            raise ValueError(
                f"{where}: expected the same as {used}, which a shared model uses for both, found "
                f"another with a recurrent layer: make them equal, {_SEPARATE}"
            )
        warnings.warn(
            f"{where} differs from {used}, which a shared model uses for both, and is ignored: "
            f"make them equal, {_SEPARATE}",
            stacklevel=2,
        )
    second["network"] = built
