"""The released weights, against transformers. These skip where the hub cannot be reached."""

import pytest

from tests.data.samples import exchange, picture, shard
from tests.families.smolvlm.building import released
from tests.verification.test_parity import verify


def test_the_released_models_first_layers_pass_verify(tmp_path):
    picture(300, 200).save(tmp_path / "a.png")
    rows = [exchange("<image>How many?", "7", images=["a.png"]), *(exchange(f"{n} + 1?", f"{n + 1}") for n in range(7))]
    settings = f"data.path={shard(tmp_path, rows)} data.max_tiles=1 train.micro_batch_size=8"
    verdict = verify(released("idefics3", weights=True), settings, 1, layers=3)
    tensors = 471 - 16 * (12 - 3) - 9 * (30 - 3)  # without the later layers of the tower and of the decoder
    assert verdict.passed and verdict.inputs.compared == 8 and len(verdict.errors.gradients) == tensors, str(verdict)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("settings", "nproc"), [("", 1), ("parallel.pipeline=2", 2), ("parallel.context=2", 2), ("parallel.tensor=3", 3)]
)
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_both_released_models_pass_verify_in_each_layout(family, settings, nproc):
    verdict = verify(released(family, weights=True), f"data.max_tiles=1 train.micro_batch_size=1 {settings}", nproc)
    assert verdict.passed, str(verdict)
