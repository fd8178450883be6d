from megatron_patch.config.schema import all_keys
from tests.support import ROOT
from toolkits.reference import reference


def test_the_reference_is_not_stale():
    stored = (ROOT / "docs/reference-keys.md").read_text()
    assert stored == reference(), "run: python -m toolkits.reference > docs/reference-keys.md"


def test_every_key_has_a_description():
    assert [name for name, key in all_keys().items() if not key.description.endswith(".")] == []
