import pytest
import torch

from benchmarks.frameworks.with_rsl_rl import MAJOR
from fastrnn import GRU, LSTM, RNN
from fastrnn._rl import trial
from tests.skrl.conftest import replays  # noqa: F401

# rl_games sets these for the whole process when it is imported.
with torch._dynamo.config.patch(cache_size_limit=torch._dynamo.config.cache_size_limit):
    import rl_games.torch_runner  # noqa: F401
torch.set_printoptions(profile="default")

# rsl_rl 4 replaced the policy with a model for each role, and 5 gave those their present arguments.
collect_ignore = ["test_rsl_rl_policies.py"] if MAJOR >= 4 else []
if MAJOR < 5:
    collect_ignore += [f"test_rsl_rl_{name}.py" for name in ("models", "steps", "graphs")]


@pytest.fixture(autouse=True)
def _on_one_thread_with_flags_restored(_repeatable):
    torch.set_num_threads(1)
    yield
    torch.set_float32_matmul_precision("highest")  # which rl_games' Runner lowers


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes it the working directory, where rl_games writes its runs."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calls(monkeypatch):
    """Lists the shape of the input of each call that trains one of our layers, outside a trial."""
    found, observe = [], trial._observe

    def unlisted(*arguments):
        count = len(found)
        try:
            return observe(*arguments)
        finally:
            del found[count:]

    monkeypatch.setattr(trial, "_observe", unlisted)

    def listing(forward):
        def listed(layer, x, *rest, **masks):
            if torch.is_grad_enabled():
                found.append(tuple(x.shape))
            return forward(layer, x, *rest, **masks)

        return listed

    for kind in (LSTM, GRU, RNN):
        monkeypatch.setattr(kind, "forward", listing(kind.forward))
    return found
