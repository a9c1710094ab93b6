"""Recurrent layers that forget when an episode ends.

The public names are those in `__all__` here, in `fastrnn.functional`, and in each framework's
module: `fastrnn.skrl`, `fastrnn.rsl_rl`, `fastrnn.rl_games` and `fastrnn.sb3`.
"""

import warnings

from fastrnn import _extension, _torch_private, functional
from fastrnn._convert import convert
from fastrnn._layers.recurrent import Recurrent
from fastrnn._version import __version__ as __version__
from fastrnn.lru import LRU
from fastrnn.mingru import MinGRU
from fastrnn.modules import GRU, LSTM, RNN

__all__ = ["GRU", "LRU", "LSTM", "RNN", "MinGRU", "Recurrent", "convert", "functional"]

if _reason := _extension.why_stale():
    warnings.warn(_reason, stacklevel=2)
if _torch_private.MISSING:
    warnings.warn(
        f"fastrnn takes slower paths, since this torch lacks {_torch_private.MISSING}", stacklevel=2
    )
