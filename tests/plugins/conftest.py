import sys

import pytest

from megatron_patch import registry
from megatron_patch.data.sources import dialects
from megatron_patch.models import family


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """What a test registers or removes ends with it."""
    registry.load_plugins([])
    for each in vars(registry).values():
        if isinstance(each, registry.Registry):
            monkeypatch.setattr(each, "_entries", dict(each._entries))
    yield
    registry.NAMED_PLUGINS.clear()
    dialects._first_to_last.cache_clear()
    family._family.cache_clear()
    for name in [name for name in sys.modules if name.startswith("_plugin_")]:
        del sys.modules[name]
