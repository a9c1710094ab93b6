import warnings

import pytest

from fastrnn._rl.graphs.recording import Recording


@pytest.fixture(autouse=True)
def _quiet_about_stock_agents():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skrl's own")
        yield


@pytest.fixture
def replays(monkeypatch):
    """Lists how many graphs each replayed function has."""
    found, replay = [], Recording.replay

    def listed(recording):
        found.append(len(recording.graphs))
        return replay(recording)

    monkeypatch.setattr(Recording, "replay", listed)
    return found
