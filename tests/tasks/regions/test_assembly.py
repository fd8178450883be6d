import pytest

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from tests.tasks.regions.building import parts


@pytest.mark.parametrize("key", ["model.projector=mlp.pth", "model.image_size=56", "model.select_layer=0"])
def test_internvls_keys_are_refused(key):
    with pytest.raises(UserError, match="does not apply to a model around SAM"):
        open_start(parse_config([*parts().split(), key]))
