import os

# Ranks and loader workers are forked from this process, and a child hangs once its parent has used a thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def fixtures():
    folder = os.environ.get("MEGATRON_PATCH_FIXTURES")
    if not folder:
        pytest.skip("set MEGATRON_PATCH_FIXTURES to the folder of real model and data files")
    return Path(folder).resolve()
