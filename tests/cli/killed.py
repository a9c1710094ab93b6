"""Runs a command line in forks that kill -9 ends at random moments, until one of them finishes.

A moment is a step of the task, or an operation on a file of the run.
"""

import contextlib
import io
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

from fastrnn._cli import main
from tests.cli.conftest import SAVE_FIGURE, Old


def dies_in_a_fork(arguments, moments):
    def count(event, details):
        nonlocal moments
        of_a_file = event.startswith(("open", "os.", "shutil.")) and "run" in str(details[:1])
        moments -= of_a_file or event == "step"
        if moments == 0:
            moments = -1
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        sys.addaudithook(count)
        try:
            os._exit(main(arguments))
        except SystemExit:  # the line is in stderr
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def step(self, action, own=Old.step):
    sys.audit("step")
    return own(self, action)


if __name__ == "__main__":
    seed, *line = sys.argv[1:]
    generator, kills, Old.step = random.Random(seed), 0, step
    with mock.patch(SAVE_FIGURE), contextlib.redirect_stdout(io.StringIO()):
        main([*line, "--out", "warm-up"])  # so that the forks import nothing
        arguments = line
        while dies_in_a_fork(arguments, generator.randint(1, 20 + 5 * kills)):
            kills += 1
            for file in Path("run").glob("**/*.pt"):
                if "draft" not in str(file):
                    torch.load(file)
            begun = Path("run/config.yaml").exists() and generator.random() < 0.5
            resumes = begun or Path("run/agent.pt").exists()
            arguments = ["train", "--resume", "run"] if resumes else line
    print(kills)
