import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_about_stock_agents():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skrl's own")
        yield
