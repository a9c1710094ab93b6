"""The Runner, which adapts the agents and players that it builds."""

from typing import Any

from rl_games import torch_runner
from rl_games.common.object_factory import ObjectFactory

from fastrnn.rl_games import _agents, _layers


class Runner(torch_runner.Runner):
    """Its agents and players reset inside the layer, where rl_games cuts a sequence at each end.

    Its agents take each gradient step as a CUDA graph, unless `cuda_graph` in `config` is False.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.algo_factory.__class__ = self.player_factory.__class__ = _Factory


class _Factory(ObjectFactory):
    """Adapts whatever it builds, so also the agents and players that a user registers."""

    def create(self, name: str, **kwargs: Any) -> Any:
        agent = super().create(name, **kwargs)
        central = getattr(agent, "central_value_net", None)
        served = _layers.serve(agent, "the network"), _layers.serve(central, "the central value")
        _agents.serve(agent, central, has_memory=any(served))
        return agent
