import pytest

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from tests.regions.building import parts


@pytest.mark.parametrize("key", ["model.projector=mlp.pth", "model.image_size=56", "model.select_layer=0"])
def test_internvls_keys_are_refused(key):
    with pytest.raises(UserError, match="applies only to InternVL"):
        open_start(parse_config([*parts().split(), key]))
