"""What the tests of graphs share. They run on a GPU, or on the mock one."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fastrnn._rl.graphs.watch import Watch

DEVICE = torch.device("cuda")
ON_A_GPU = [pytest.mark.device, pytest.mark.gpu, pytest.mark.usefixtures("replays")]
capturing = torch.cuda.is_current_stream_capturing


def watched():
    return isinstance(_get_current_dispatch_mode(), Watch)
