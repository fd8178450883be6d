import gc

import pytest


@pytest.fixture
def frozen_objects():
    """Each of Energon's workers begins by looking at every object that is not frozen, which takes seconds."""
    gc.freeze()
    yield
    gc.unfreeze()
