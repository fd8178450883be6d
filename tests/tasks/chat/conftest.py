import gc
import multiprocessing

import pytest


@pytest.fixture
def frozen_objects():
    """Each of Energon's workers begins by looking at every object that is not frozen, which takes seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def ended_workers():
    """Energon's loader is held by a cycle. Left to the collector, it waits 5 seconds for each worker, in any test."""
    yield
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()
