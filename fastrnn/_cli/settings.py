"""A run's settings: a Runner's configuration, with a section of the command's own."""

import contextlib
import copy
import io
import logging
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import skrl
import torch
import yaml
from gymnasium import spaces

from fastrnn._cli import CELLS, fitting, observations, overrides, tasks
from fastrnn.skrl import Runner
from fastrnn.skrl._runner import agents, configuration, models, networks, values

SECTION = "x-fastrnn"  # the Runner passes over a key that begins with x-
HEADER = (
    b"# The settings of a run of `fastrnn train`. Give this file to --config to repeat the run."
)
_DEFAULTS: dict[str, Any] = {
    "env": None,
    "env_kwargs": {},
    "num_envs": "auto",
    "vectorization": "sync",
    "eval_every": None,
    "eval_episodes": "auto",
    "observations": "auto",
    "action_mask": "auto",
    "previous_action": False,
    "previous_reward": False,
    "decay_learning_rate": False,
    "final_gae_lambda": None,
    "relative_noise": False,
}
# Keys of skrl's for which the command allows only one value, with that value and the reason.
_FIXED = {
    "store_separately": (False, "saves each checkpoint as one file"),
    "headless": (True, "renders nothing"),
    "render_interval": (1, "renders nothing"),
    "stochastic_evaluation": (False, "evaluates the mean or likeliest action"),
}
_SECTIONS = (SECTION, "seed", "models", "memory", "agent", "trainer")
_CHOICES = {
    "vectorization": tuple(tasks.VECTORS),
    "observations": observations.FORMS,
    "action_mask": observations.MASK_SOURCES,
}
_RANGES = {
    "num_envs": values.Range(1, 65_536, whole=True),
    "eval_every": values.Range(1, whole=True),
    "eval_episodes": values.Range(0, 10**7, whole=True),
    "final_gae_lambda": values.SHARE,
}
# "auto" gives a larger budget more environments, and so larger batches and cheaper transitions.
_FEWEST_ENVS, _USUAL_ENVS, _MOST_ENVS, _USUAL_TIMESTEPS = 16, 32, 128, 6400
_EXPONENTIAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_SMALLEST_MEMORY = 1024  # steps; it leaves room for any usual window


class Settings:
    def __init__(self, path: Path, changes: Iterable[tuple[str, Any]] = ()) -> None:
        """Reads a file, sets the dotted keys in `changes`, and checks what the command itself uses.

        The Runner checks the rest.
        """
        given = Runner.load_cfg_from_yaml(path)
        spellings = [key for key in given if str(key).lower() == SECTION]
        spelt = spellings[0] if len(spellings) == 1 else SECTION
        given = {SECTION: given.pop(spelt, {})} | given  # first, where a reader finds the task
        for key, value in changes:
            if (section := key.partition(".")[0]) not in _SECTIONS:
                expected = f"a key that begins with one of {[*_SECTIONS]}"
                raise values.invalid("--set", expected, section)
            overrides.set_key(given, key, value)
        self.cfg = cfg = values.parsed(given)
        self.own = cfg[SECTION] = own = _own_section(given[SECTION])
        for key in ("models", "agent", "trainer"):
            values.mapping(key, cfg.get(key))
        self.agent = agents.name_in(cfg["agent"])
        if (final := own.get("final_gae_lambda")) is not None and self.agent != "PPO":
            where = f"{SECTION}.final_gae_lambda"
            raise values.invalid(where, f"null for {self.agent}", final, "remove it")
        if self.agent in ("TD3", "DDPG") and self.own.pop("relative_noise"):  # its earlier place
            cfg["agent"].setdefault("relative_noise", True)
        elif not self.own.get("relative_noise", True):
            del self.own["relative_noise"]
        cfg["agent"]["class"] = f"{self.agent}_RNN"  # ours, even with no recurrent layer
        self.experiment = values.mapping("agent.experiment", cfg["agent"].get("experiment", {}))
        wandb = self.experiment.get("wandb", False)
        self.logs_to_wandb = values.read("agent.experiment.wandb", wandb, False)
        cfg["seed"] = values.number("seed", cfg.get("seed") or 0, values.SEED)

    def refuse_idle_keys(self) -> None:
        """Refuses a key that the command would train without. A stored run goes on as it began."""
        cfg, agent = self.cfg, self.cfg["agent"]
        configuration.refuse_idle_keys(cfg)
        for key in cfg:
            if key != SECTION and values.closest(key, [SECTION]):
                raise ValueError(f"{key} would be ignored: move its keys to {SECTION}")
        if self.own["decay_learning_rate"] and agent.get("learning_rate_scheduler"):
            raise ValueError(
                f"agent.learning_rate_scheduler would have no effect, since {SECTION}."
                "decay_learning_rate sets the rates: remove one of them"
            )
        if "relative_noise" in self.own:
            raise values.idle(f"{SECTION}.relative_noise", f"{self.agent} adds no noise")
        for where, section in (("agent.experiment", self.experiment), ("trainer", cfg["trainer"])):
            for key, (value, reason) in _FIXED.items():
                if section.get(key, value) != value:
                    raise values.idle(f"{where}.{key}", f"the command {reason}")

    @property
    def transitions(self) -> int:
        return int(self.cfg["trainer"]["timesteps"] * self.own["num_envs"])

    @property
    def evaluation_seed(self) -> int:
        return int(self.cfg["seed"] + 1)

    @property
    def task(self) -> str:
        return self.own["env"] or "a pendulum that hides its velocity"

    @property
    def title(self) -> str:
        layers = "no recurrent" if self.cell == "none" else self.cell.upper()
        return f"{self.agent} with {layers} layers, on {self.task}"

    def timesteps_after(self, transitions: int) -> int:
        """Returns the timesteps that the budget leaves after that many transitions."""
        return int((self.transitions - transitions) // self.own["num_envs"])

    def set_budget(self, transitions: int | None, timesteps: int | None) -> None:
        """Sets the timesteps from a flag or the configuration. Transitions are rounded down."""
        if transitions is None:
            timesteps = timesteps or self.cfg["trainer"].get("timesteps")
            timesteps = values.number("trainer.timesteps", timesteps, values.Range(1, whole=True))
        if self.own["num_envs"] == "auto":
            wanted = transitions / _USUAL_TIMESTEPS if transitions else _USUAL_ENVS
            self.own["num_envs"] = min(max(2 ** round(math.log2(wanted)), _FEWEST_ENVS), _MOST_ENVS)
        count = self.own["num_envs"]
        if transitions and transitions < count:
            expected = f"at least {count}, a step of each environment"
            raise values.invalid("--transitions", expected, transitions)
        self.cfg["trainer"]["timesteps"] = transitions // count if transitions else timesteps

    def set_cell(self, cell: str) -> None:
        """Replaces every recurrent layer: for "none", with a dense layer of its size."""
        if self.cell == "none":
            raise ValueError(
                f"--cell {cell} replaces recurrent layers, and the configuration has none: add "
                f"one such as `{cell}: 64` to its layers"
            )
        for role, model in self.cfg["models"].items():
            if isinstance(model, dict):
                model["network"] = networks.read(f"models.{role}.network", model.get("network"))
                for container in model["network"]:
                    _replace_cells(container, cell)
        if cell == "none" and self.agent != "PPO":
            # The sequences become single steps: keep the number of transitions in a batch.
            agent = self.cfg["agent"]
            length = agents.read(agent).sequence_length
            agent["batch_size"] = agent.get("batch_size", 64) * length
            agent |= {"sequence_length": 1, "burn_in": 0}

    @property
    def cell(self) -> str:
        return next((word for word in models.words(self.cfg["models"]) if word in CELLS), "none")

    def fit_to(self, task: Any) -> None:
        """Fits the networks to a bare environment's observations, and the policy to its actions."""
        tasks.check_actions(actions := task.action_space)
        policy = self.cfg["models"].get("policy")
        if isinstance(actions, (spaces.Discrete, spaces.MultiDiscrete)):
            if self.agent != "PPO":
                raise ValueError(
                    f"expected Box actions for {self.agent}, found {actions}: use --agent ppo"
                )
            if _is_gaussian(policy):
                kind = "MultiCategoricalMixin" if actions.shape else "CategoricalMixin"
                kept = {key: policy.get(key) for key in ("network", "output")}
                self.cfg["models"]["policy"] = {"class": kind, **kept}
        for note in fitting.fit(self.cfg["models"], self.own, task) if self.own["env"] else ():
            print(note)

    def environments(self, count: int, device: torch.device, seed: int, **changes: Any) -> Any:
        """Makes the run's environments. `changes` replace arguments of `tasks.make`."""
        keys = "previous_action", "previous_reward", "env_kwargs", "vectorization"
        arguments = {key: self.own[key] for key in (*keys, "observations", "action_mask")} | changes
        return tasks.make(self.own["env"], count, device, seed, **arguments)

    def agent_for(self, env: Any, timesteps: int = 0) -> Any:
        """Builds an agent that writes no files. With no timesteps, it is for playing."""
        cfg = copy.deepcopy(self.cfg)
        silent = {"write_interval": 0, "checkpoint_interval": 0, "wandb": False}
        cfg["agent"]["experiment"] = self.experiment | silent
        cfg["trainer"] |= {"timesteps": timesteps, "close_environment_at_exit": False}
        policy, memory = cfg["models"].get("policy"), cfg.get("memory")
        if not timesteps and _is_gaussian(policy) and tasks.has_bounds(env.action_space):
            policy["clip_actions"] = True  # as the environments do, so that an export does too
        if self.agent != "PPO" and isinstance(memory, dict):
            size = values.number("memory.memory_size", memory.get("memory_size"), values.Range(1))
            memory["memory_size"] = min(size, max(timesteps, _SMALLEST_MEMORY))
        skrl.logger.setLevel(logging.ERROR)  # or it tells of the seed, and of renamed keys
        # The networks are small, and this way a seed repeats whatever the number of cores.
        torch.set_num_threads(1)
        with contextlib.redirect_stdout(io.StringIO()):  # skrl 1.4 prints each model's source
            return Runner(env, cfg).agent

    def interval(self, name: str, parts: int) -> int:
        """Returns the timesteps between two writes or checkpoints. "auto" gives `parts` of them."""
        key, steps = f"{name}_interval", values.Range(0, whole=True)
        given = values.read(
            f"agent.experiment.{key}", self.experiment.get(key, "auto"), "auto", steps
        )
        return max(self.cfg["trainer"]["timesteps"] // parts, 1) if given == "auto" else int(given)

    def as_yaml(self) -> bytes:
        style = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True}
        return HEADER + f"\n{yaml.safe_dump(self.cfg, **style)}".encode()


def _own_section(given: Any) -> dict[str, Any]:
    own = _DEFAULTS | values.section(SECTION, values.parsed(given), _DEFAULTS, **_RANGES)
    if not isinstance(own["env"], (str, type(None))):
        raise values.invalid(f"{SECTION}.env", "a gymnasium id, or null", own["env"])
    for key, allowed in _CHOICES.items():
        own[key] = values.choice(f"{SECTION}.{key}", own[key], allowed)
    arguments = values.mapping(f"{SECTION}.env_kwargs", given.get("env_kwargs") or {})
    own["env_kwargs"] = _as_python_reads(arguments)
    for key in ("env_kwargs", "vectorization") if own["env"] is None else ():
        if own[key] != _DEFAULTS[key]:
            raise values.idle(f"{SECTION}.{key}", "without --env the task is not gymnasium's")
    return own


def _as_python_reads(value: Any) -> Any:
    """Converts `None` and numbers such as `1e-3`, which YAML leaves as text. Other text stays."""
    if isinstance(value, dict):
        return {key: _as_python_reads(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_python_reads(item) for item in value]
    if value == "None":
        return None
    return float(value) if isinstance(value, str) and _EXPONENTIAL.fullmatch(value) else value


def _is_gaussian(model: Any) -> bool:
    return isinstance(model, dict) and str(model.get("class")).lower() == "gaussianmixin"


def _replace_cells(container: dict[str, Any], cell: str) -> None:
    for i, layer in enumerate(container["layers"]):
        ((kind, keywords),) = layer.items()
        if kind in networks.RECURRENT_LAYERS and cell == "none":
            container["layers"][i] = keywords["hidden_size"]
            container["activations"][i] = container["activations"][i] or "tanh"
        elif kind in networks.RECURRENT_LAYERS and cell != kind:
            common = {k: keywords[k] for k in keywords if k in networks.RECURRENT_KEYS[cell]}
            container["layers"][i] = {cell: common}
