import gc

import pytest


@pytest.fixture(scope="package", autouse=True)
def quick_heap_walks():
    """Each watch searches the heap for wrappers. What pytest has imported need not be searched."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
