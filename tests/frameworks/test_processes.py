"""Two processes with different rollouts learn the weights that the framework's two would."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.frameworks.with_rsl_rl import MAJOR
from tests.processes import python

pytestmark = pytest.mark.slow


def run(framework, folder):
    def rank(number):
        python(
            "-m",
            "tests.frameworks.two_processes",
            framework,
            number,
            folder,
            GLOO_SOCKET_IFNAME="lo",
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(rank, "01"))


@pytest.mark.skipif(MAJOR < 5, reason="it takes its own steps")
def test_rsl_rl_also_where_one_process_cannot_take_our_steps(tmp_path):
    run("rsl_rl", tmp_path)


def test_rl_games(tmp_path):
    run("rl_games", tmp_path)
