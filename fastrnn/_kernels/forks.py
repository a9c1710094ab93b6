"""Sets a forked process to one thread.

A fork inherits OpenMP's pool without its threads, and would wait for ever on them. The package
imports this module at once, so that it sees every fork.
"""

import os
import sys

import torch

in_child = False  # in a forked child, the CPU kernels take one thread


def _after_fork() -> None:
    global in_child
    in_child = True
    # The kernels may have started the pool, on which torch's own ops around them would hang too.
    if "fastrnn._kernels.cpu" in sys.modules:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
