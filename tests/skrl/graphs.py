"""What the tests of graphs share. They run on a GPU if there is one, and else on the tape."""

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fastrnn._rl.graphs.watch import Watch
from tests.oracle import GPU
from tests.skrl.tape import Tape

DEVICE = torch.device("cuda" if GPU else "cpu")


def capturing():
    if GPU:
        return torch.cuda.is_current_stream_capturing()
    return isinstance(_get_current_dispatch_mode(), Tape)


def watched():
    return isinstance(_get_current_dispatch_mode(), Watch)
