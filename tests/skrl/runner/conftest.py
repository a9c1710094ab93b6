import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(_repeatable):
    """These models are too small for a second thread to do more than wait."""
    torch.set_num_threads(1)
