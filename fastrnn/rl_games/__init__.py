"""rl_games' `Runner`, on fastrnn's layers and CUDA graphs. Needs the extra `fastrnn[rl-games]`."""

try:
    import rl_games  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fastrnn.rl_games needs rl_games: install fastrnn with its [rl-games] extra"
    ) from error

from fastrnn.rl_games._layers import RnnWithDones as _RnnWithDones
from fastrnn.rl_games._runner import Runner

__all__ = ["Runner"]

_LSTMWithDones = _GRUWithDones = _RnnWithDones  # pickled networks name these
