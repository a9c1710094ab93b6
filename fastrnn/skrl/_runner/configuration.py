"""Checks a Runner's configuration, and puts it in the form that skrl's Runner takes."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from skrl.memories.torch import RandomMemory

from fastrnn.skrl._compat import runner as version
from fastrnn.skrl._models.actions import ActionScale
from fastrnn.skrl._runner import agents, models, values
from fastrnn.skrl._runner.values import invalid

_TOP_KEYS = ("seed", "models", "memory", "agent", "trainer")
_MEMORY_KEYS = values.keywords(RandomMemory, without=("num_envs", "device")) | {"class": ""}
_TRAINER_KEYS = version.trainer_defaults() | {"class": "", "disable_progressbar": None}


class Configuration(NamedTuple):
    for_skrl: Mapping[str, Any]
    own_models: bool = False  # whether our instantiators build them
    agent: agents.AgentSection | None = None  # unless the agent is skrl's
    action_scale: ActionScale | None = None


def read(cfg: Any, env: Any) -> Configuration:
    values.check_size("the configuration", cfg)
    if not isinstance(cfg, Mapping) or not cfg:
        advice = "its file may be empty"
        raise invalid("the configuration", f"the keys {list(_TOP_KEYS)}", cfg, advice)
    found = values.parsed(cfg)
    models.check_inputs(found.get("models"), env)
    if not (agents.names_ours(found.get("agent")) or models.need_our_agent(found.get("models"))):
        if models.are_beyond_skrl(found.get("models")):
            return Configuration({**cfg, "models": models.read(found["models"])}, own_models=True)
        return Configuration({**cfg, "models": _without_aliases(cfg.get("models"))})

    for key in found:
        if (meant := values.closest(key, _TOP_KEYS)) and meant not in found:
            raise invalid(str(key), f"a key among {list(_TOP_KEYS)}", key, f"write {meant}")
    agent = agents.read(found.get("agent"))
    _check_other_keys(found, agents.keys(agent.name))
    trainer = values.section(
        "trainer", found.get("trainer"), _TRAINER_KEYS, timesteps=values.Range(0, whole=True)
    )
    checked = {
        "seed": values.read("seed", found.get("seed"), None, values.SEED),
        "models": models.read_for(agent.name, found.get("models"), env),
        "memory": _memory(found.get("memory", {}), agent.for_skrl.get("rollouts"), env.num_envs),
        "agent": agent.for_skrl,
        "trainer": trainer | _class("trainer", trainer, "SequentialTrainer"),
    }
    scale = models.action_scale(found["models"], checked["models"]["policy"], env)
    return Configuration(checked, own_models=True, agent=agent, action_scale=scale)


def refuse_idle_keys(cfg: Mapping[str, Any]) -> None:
    """Refuses keys that would have no effect on training. An agent that only plays skips this."""
    agent, memory = cfg["agent"], cfg.get("memory", {})
    name = agents.name_in(agent)
    kind, reasons = agents.AGENTS[name], {}
    for key in version.IGNORED_PPO_KEYS if kind.on_policy else ():
        reasons[f"agent.{key}"] = agent.get(key) and "this version of skrl has none for PPO"
    if (
        isinstance(rates := agent.get("learning_rate"), list)
        and len({*rates[kind.rates - 1 :]}) > 1
    ):
        reasons["agent.learning_rate"] = f"{name} takes {kind.rates} rate(s), not {len(rates)}"
    if str(agent.get("learning_rate_scheduler")).lower() == "kladaptivelr" and not kind.on_policy:
        reasons["agent.learning_rate_scheduler"] = f"{name} has no KL divergence to adapt to"
    if agent.get("rewards_shaper") and agent.get("rewards_shaper_scale") not in (None, 1):
        reasons["agent.rewards_shaper"] = "rewards_shaper_scale takes its place"
    for key, arguments in agent.items():
        if arguments and (component := key.removesuffix("_kwargs")) not in agent:
            reasons[f"agent.{key}"] = f"there is no agent.{component}"
    if memory.get("replacement") == kind.on_policy:
        reasons["memory.replacement"] = f"{name} always draws with{'out' * kind.on_policy} it"
    for where, reason in reasons.items():
        if reason:
            raise values.idle(where, reason)


def _without_aliases(section: Any) -> Any:
    """Copies each model, since skrl deletes the class that `critic_2: *critic` shares."""
    if not isinstance(section, Mapping):
        return section
    return {role: copy.copy(model) for role, model in section.items()}


def _check_other_keys(cfg: dict[str, Any], agent_keys: Mapping[str, Any]) -> None:
    """Refuses or warns of top-level keys that skrl ignores, unless they only hold an anchor."""
    sections = {"agent": agent_keys, "trainer": _TRAINER_KEYS, "memory": _MEMORY_KEYS}
    for key, value in cfg.items():
        if key in _TOP_KEYS or str(key).startswith("x-"):
            continue
        homes = [
            name
            for name, keys in (sections | {"models": ["separate", models.SCALE_ACTIONS]}).items()
            if key in keys
        ]
        if not homes:
            warnings.warn(
                f"the configuration's key {key!r} is ignored, since it is none of "
                f"{list(_TOP_KEYS)}: remove it, or if it holds an anchor, call it 'x-{key}'",
                stacklevel=4,
            )
        elif not isinstance(home := cfg.get(homes[0]), dict) or home.get(key, ...) != value:
            raise ValueError(
                f"{key}: expected it under {homes[0]}, found it at the top level, where it would "
                "be ignored: move it there"
            )


def _memory(section: Any, rollouts: int | None, num_envs: int) -> dict[str, Any]:
    found = values.section("memory", section, _MEMORY_KEYS | {"memory_size": None})
    size = found.get("memory_size", -1)
    if rollouts and size not in (-1, rollouts):
        raise invalid("memory.memory_size", f"-1, or agent.rollouts, {rollouts}", size)
    size = rollouts or values.number("memory.memory_size", size, values.Range(1, whole=True))
    if size * num_envs > values.MOST_TRANSITIONS:
        expected = f"at most {values.MOST_TRANSITIONS // num_envs:,}"
        reason = (
            f"it counts the steps of each of {num_envs:,} environments, and the memory holds at "
            f"most {values.MOST_TRANSITIONS:,} transitions"
        )
        raise invalid(
            "agent.rollouts" if rollouts else "memory.memory_size", expected, size, reason
        )
    return found | _class("memory", found, "RandomMemory") | {"memory_size": size}


def _class(where: str, section: dict[str, Any], only: str) -> dict[str, str]:
    return {"class": values.choice(f"{where}.class", section.get("class", only), [only])}
