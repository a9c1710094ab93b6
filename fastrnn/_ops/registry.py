"""An alias, until its last importers have moved to `choice`."""

import sys

from fastrnn._ops import choice
from fastrnn._ops.choice import NAMES, load

__all__ = ["NAMES", "load"]
sys.modules[__name__] = choice
