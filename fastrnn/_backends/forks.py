"""Whether this process is a fork. Imported with the package, since the kernels load too late.

A fork inherits OpenMP's pool without its threads, and would wait for ever on them.
"""

import os

in_child = False


def _note_fork() -> None:
    global in_child
    in_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
