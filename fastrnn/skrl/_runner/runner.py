"""`Runner`, which builds recurrent models and agents from skrl's YAML."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from skrl import config

from fastrnn.skrl._agents.common import scalers
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat import runner as version
from fastrnn.skrl._environments import report_episode_ends
from fastrnn.skrl._runner import configuration, instantiators, values
from fastrnn.skrl._runner.agents import AGENTS, AgentSection


class Runner(version.RunnerBase):
    """Builds models, an agent and a trainer from a configuration, as skrl's `Runner` does.

    Its networks may also hold the layers `lstm`, `gru`, `rnn`, `mingru`, `lru` and `layer_norm`.
    With a recurrent layer, or an `agent.class` that ends in `_RNN`, the agent is fastrnn's. That
    agent hears from `env` where episodes end, so a loop of only `act` and `env.step` resets its
    state. Any other configuration trains with skrl's own agent.

    Args:
        env: an environment from `wrap_env`, fastrnn's or skrl's.
        cfg: the sections `models`, `memory`, `agent` and `trainer`, and any `seed`, as
            `load_cfg_from_yaml` reads them.
        kwargs: go to skrl's `Runner`.

    Example:
        >>> import gymnasium
        >>> from fastrnn.skrl import Runner, wrap_env
        >>> net = [{"name": "net", "input": "OBSERVATIONS", "layers": [16, {"lstm": 16}]}]
        >>> cfg = {
        ...     "models": {
        ...         "policy": {"class": "CategoricalMixin", "network": net, "output": "ACTIONS"},
        ...         "value": {"class": "DeterministicMixin", "network": net, "output": "ONE"},
        ...     },
        ...     "agent": {"class": "PPO", "rollouts": 8},
        ...     "trainer": {"timesteps": 8, "headless": True},
        ... }
        >>> env = wrap_env(gymnasium.make_vec("CartPole-v1", 4, "sync"), verbose=False)
        >>> runner = Runner(env, cfg)
        >>> runner.run()
        >>> type(runner.agent).__name__
        'PPO_RNN'
    """

    def __init__(self, env: Any, cfg: Mapping[str, Any], **kwargs: Any) -> None:
        self._configuration, self._given = configuration.read(cfg, env), values.parsed(cfg)
        self._num_envs = env.num_envs
        super().__init__(env, self._configuration.for_skrl, **kwargs)
        seed = self._configuration.for_skrl.get("seed")
        if self._configuration.own_models and seed is not None:
            version.seed_environment(env, seed + config.torch.rank * env.num_envs)
        if self._configuration.agent:
            report_episode_ends(env, self.agent)

    def run(self, mode: str = "train") -> None:
        """Trains or evaluates. It refuses to train with a key that would have no effect."""
        if mode == "train" and self._configuration.agent:
            configuration.refuse_idle_keys(self._given)
        super().run(mode)

    @staticmethod
    def load_cfg_from_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
        """Reads a configuration. A faulty file raises an error that names the file and the line."""
        from fastrnn.skrl._runner import yaml_file  # skrl does not depend on PyYAML

        return yaml_file.load(path)

    def _find(self, name: str, skrls: Callable[[str], Any]) -> Any:
        _, own_models, agent, scale = self._configuration
        if agent and name.upper() == agent.name:
            return functools.partial(self._make_agent, agent)
        if own_models and name in (*instantiators.CLASSES, instantiators.SHARED):
            sizes = self._num_envs, agent.sequence_length if agent else 1
            return functools.partial(instantiators.instantiate, name, *sizes, scale)
        component = skrls(name)
        if component in instantiators.SKRL_INSTANTIATORS:
            return functools.partial(instantiators.with_float32_spaces, component)
        return component

    def _make_agent(self, agent: AgentSection, **arguments: Any) -> Any:
        # A squashed policy has bounds where the environment has none, and noise must keep to them.
        arguments["action_space"] = arguments["models"]["policy"].action_space
        if shaper := self._given["agent"].get("rewards_shaper"):  # which skrl 1.4's Runner drops
            arguments["cfg"]["rewards_shaper"] = arguments["cfg"]["rewards_shaper"] or shaper
        cfg, (_, scaler) = arguments["cfg"], api.OBSERVED[api.OBSERVATIONS]
        cfg[scaler] = scalers.kind_for(arguments["observation_space"], cfg.get(scaler))
        return AGENTS[agent.name].implementation(**arguments, **agent.keywords)
