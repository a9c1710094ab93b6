import contextlib
import warnings
import weakref

import pytest

from fastrnn._rl.graphs.recording import Recording
from tests.oracle import GPU
from tests.skrl import tape


@pytest.fixture(autouse=True)
def _quiet_about_stock_agents():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skrl's own")
        yield


@pytest.fixture
def replays(monkeypatch):
    """Graphs, on a tape if there is no GPU. Lists how many graphs each replayed function has."""
    found, last, replay = [], [], Recording.replay

    def listed(recording):
        found.append(len(recording.graphs))
        for graph in [] if GPU else last:  # nothing may count on what the pool held before
            if graph() and graph() not in recording.graphs:
                graph().spoil()
        last[:] = map(weakref.ref, recording.graphs)
        return replay(recording)

    monkeypatch.setattr(Recording, "replay", listed)
    with contextlib.nullcontext() if GPU else tape.installed():
        yield found
