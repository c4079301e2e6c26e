import pytest

from pystate.parallel import reset_algo_parameters


@pytest.fixture(autouse=True)
def default_settings():
    yield
    reset_algo_parameters()
