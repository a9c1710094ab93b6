"""Sets a forked process to one thread. It is imported with the package, before any fork.

A fork inherits OpenMP's pool without its threads, and would wait for ever on them.
"""

import os
import sys

import torch

in_child = False  # there the CPU kernels take one thread


def _after_fork() -> None:
    global in_child
    in_child = True
    # The kernels may have started the pool, on which torch's own ops around them would hang too.
    if "fastrnn._kernels.cpu" in sys.modules:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
