"""`Runner`: skrl's, with recurrent models and agents from the same YAML."""

import functools
from collections.abc import Mapping
from typing import Any

from skrl.utils.runner import torch as stock

from fastrnn.skrl._agents.ppo import PPO_RNN
from fastrnn.skrl._agents.sac import SAC_RNN
from fastrnn.skrl._environments import report_episode_ends
from fastrnn.skrl._runner import configuration as _configuration
from fastrnn.skrl._runner import generated as _generated

_AGENTS = {"ppo": PPO_RNN, "sac": SAC_RNN}


class Runner(stock.Runner):
    """skrl's `Runner`, with the same arguments, whose networks may hold `lstm` and `gru` layers.

    With one, the agent is `PPO_RNN` or `SAC_RNN`, and it hears from `env` where episodes end, so
    a loop of only `act` and `env.step` resets its state. Any other configuration goes to skrl
    untouched.
    """

    _recurrent: _configuration.Configuration | None = None

    def __init__(self, env: Any, cfg: Mapping[str, Any], **kwargs: Any) -> None:
        if _configuration.is_recurrent(cfg):
            self._recurrent = _configuration.read(self, env, cfg)
            cfg = self._recurrent.for_skrl
        super().__init__(env, cfg, **kwargs)
        if self._recurrent:
            report_episode_ends(env, self.agent)

    def _component(self, name: str) -> Any:
        if self._recurrent and name in _AGENTS:
            return functools.partial(_AGENTS[name], **self._recurrent.keywords)
        if self._recurrent and name in (*_generated.CLASSES, _generated.SHARED):
            sizes = self._env.num_envs, self._recurrent.sequence_length
            return functools.partial(_generated.instantiate, name, *sizes)
        return super()._component(name)
