"""Two processes on one GPU, over gloo. Graphs are cut around the all-reduce."""

import concurrent.futures
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.processes import python

pytestmark = [pytest.mark.device, pytest.mark.gpu]
AGENTS = {
    "ppo": {"kl_threshold": 0.02, "learning_epochs": 2, "mini_batches": 1},
    "sac": {"learning_starts": 42},
}


def train(folder, rank):
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    with mock.patch("torch.distributed.init_process_group"):  # skrl's import would start NCCL
        from fastrnn._rl.graphs.recording import Recording
        from tests.skrl.agents.test_graphs import Run

    found, replay = {}, Recording.replay
    for name, cfg in AGENTS.items():
        # One rank replays and the other does not, as after a refusal.
        for way, cuda_graph in (("eager", False), ("graphed", rank == 0)):
            run = Run(name, folder, cuda_graph, **cfg)
            torch.manual_seed(rank)
            with mock.patch.object(Recording, "replay", autospec=True, side_effect=replay) as spy:
                run.train()
            found[name, way] = run.agent.policy.state_dict()
        found[name, "pieces"] = max([len(call.args[0].graphs) for call in spy.mock_calls] or [0])
    torch.save(found, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_a_graphed_rank_and_an_eager_one_end_alike(tmp_path):
    def start(rank):
        python("-m", __name__, tmp_path, RANK=rank, WORLD_SIZE=2, GLOO_SOCKET_IFNAME="lo")
        return torch.load(tmp_path / f"{rank}.pt")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = pool.map(start, (0, 1))
    for name in AGENTS:
        assert first[name, "pieces"] > 1
        torch.testing.assert_close(first[name, "graphed"], second[name, "graphed"], rtol=0, atol=0)
        torch.testing.assert_close(first[name, "graphed"], second[name, "eager"])


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(os.environ["RANK"]))
