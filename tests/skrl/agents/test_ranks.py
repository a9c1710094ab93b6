"""Two processes, with different data and different initial weights."""

import concurrent.futures

import pytest
import torch

from tests.processes import python
from tests.skrl.versions import OBSERVATION_SCALER


def test_two_ranks_end_alike(tmp_path):
    def start(rank):
        group = {"RANK": rank, "WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}
        python("-m", "tests.skrl.agents.rank", tmp_path, CUDA_VISIBLE_DEVICES="", **group)

    def saved(name):
        stored = torch.load(tmp_path / f"{name}.pt", weights_only=False)
        parts = {key: part.get("state", part) for key, part in stored.items()}
        rates = [part["param_groups"][0]["lr"] for part in stored.values() if "state" in part]
        return parts | {"fastrnn": stored["fastrnn"]["log_entropy_coefficient"], "rates": rates}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(start, (0, 1)))

    for name in ("ppo", "sac"):
        torch.testing.assert_close(saved(f"{name}-0"), saved(f"{name}-1"), rtol=0, atol=0)
    assert not (tmp_path / "files-1").exists()
    assert len(list(tmp_path.glob("files-0/*/checkpoints/agent_24.pt"))) == 2

    first, second = (torch.load(tmp_path / f"found-{rank}.pt") for rank in (0, 1))
    ppo = saved("ppo-0")
    steps = ppo["optimizer"][0]["step"]
    assert 3 <= steps < 18  # some epochs were stopped
    assert ppo["rates"] != [0.02]
    # One for each step or stop, and one for the scalers after each update.
    assert steps + 3 < first["ppo"]["all_reduces"] <= 18 + 3
    assert first["sac"]["all_reduces"] == 8 * (2 + 1)

    seen = [found["ppo"]["observations"].flatten(0, 1).double() for found in (first, second)]
    assert not seen[0].equal(seen[1])
    mean = torch.cat(seen).sum(0) / (2 + 2 * len(seen[0]))  # each starts with a count of 1, at 0
    torch.testing.assert_close(ppo[OBSERVATION_SCALER]["running_mean"], mean, rtol=1e-5, atol=0)
    variance = ppo[OBSERVATION_SCALER]["running_variance"]
    assert variance.tolist() == pytest.approx(torch.cat(seen).var(0).tolist(), rel=0.1)
