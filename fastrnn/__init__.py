"""LSTM and GRU layers that forget when an episode ends.

The public names are those in `__all__` here, in `fastrnn.functional` and in `fastrnn.skrl`.
"""

from fastrnn import functional
from fastrnn._convert import convert
from fastrnn.modules import GRU, LSTM

__all__ = ["GRU", "LSTM", "convert", "functional"]
__version__ = "0.1.0"
