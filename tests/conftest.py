import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are first imported

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FASTRNN_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marked = item.get_closest_marker("slow_if_interpreted") and not torch.cuda.is_available()
        if marked and item.callspec.params["backend"] == "triton":
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeded, in true float32, on two threads. A test of anything else says so."""
    torch.manual_seed(0)
    torch.set_num_threads(2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
