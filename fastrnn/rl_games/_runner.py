"""The Runner, which adapts the agents and players that it builds."""

from typing import Any

from rl_games import torch_runner
from rl_games.common.object_factory import ObjectFactory

from fastrnn.rl_games import _agents, _layers


class Runner(torch_runner.Runner):
    """rl_games' Runner, whose agents and players reset inside the recurrent layer.

    It takes the arguments and the configuration of rl_games' class. Each layer is called once for
    a whole `[seq_length, sequences, F]` minibatch. On a GPU, each gradient step of PPO is a CUDA
    graph, unless `cuda_graph` under `params.config` is False.

    Example:
        Here `config` is an rl_games YAML file, loaded as a dict.

        >>> from fastrnn.rl_games import Runner
        >>> runner = Runner()
        >>> runner.load(config)
        >>> results = runner.run({"train": True})
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.algo_factory.__class__ = self.player_factory.__class__ = _Factory


class _Factory(ObjectFactory):
    """Adapts every agent and player that it builds, including those that a user registers."""

    def create(self, name: str, **kwargs: Any) -> Any:
        agent = super().create(name, **kwargs)
        central = getattr(agent, "central_value_net", None)
        served = _layers.serve(agent, "the network"), _layers.serve(central, "the central value")
        _agents.serve(agent, central, has_memory=any(served))
        return agent
