import io

import numpy as np
import pytest
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.media.pixels import choose_reduction, from_pillow, image_tensor, load_frames, resized
from megatron_patch.data.media.visual import Visual
from tests.data.samples import IMAGE, batch_of, chat, encoded, picture, tiny_encoder

# Fine stripes show a shift of a fraction of a pixel, and the odd sides leave the decoder partial blocks.
STRIPES = 40 * np.sin(np.arange(801) / 9)[:, None] + 40 * np.sin(np.arange(601) / 9)[:, None, None]
STRIPED = Image.fromarray((np.array(picture(801, 601)) * 0.35 + 83 + STRIPES).astype(np.uint8))


def error(data, ratio, source=None):
    source = source or decode_image(data).size[::-1]
    visual = Visual("image", ("a",), None, source, tuple(int(side / ratio) for side in source), (1, 1, 1), 1)
    (fast,), (exact,) = (load_frames(visual, {"a": data}, fast) for fast in (True, False))
    assert fast.shape == exact.shape == (3, *visual.size)
    return (fast.float() - exact).abs().mean()


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True, "subsampling": 0}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_exact_decoding_equals_pillow(mode, subsampling, options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 51, 3), dtype=np.uint8))
    data = encoded(noise.convert(mode), "JPEG", **{"subsampling": subsampling, **options})
    assert np.array_equal(image_tensor(data).permute(1, 2, 0), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(("ratio", "reduction"), [(3.5, 2), (12, 4)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_reduction_is_within_a_level(mode, ratio, reduction):
    assert choose_reduction((2400, 2400), (int(2400 / ratio),) * 2) == reduction
    assert 0 < error(encoded(STRIPED.convert(mode), "JPEG", quality=90), ratio) < 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_turned_photographs_are_scaled_too(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert 0 < error(encoded(STRIPED, "JPEG", exif=exif), 4) < 1


def test_real_photographs_are_within_a_level_at_the_worst_ratios(fixtures):
    """Each ratio is the least at which its reduction is used."""
    photographs = [path.read_bytes() for path in sorted(fixtures.glob("data/**/*.jpg"))]
    assert photographs
    for ratio in (3.4, 12):
        errors = [error(data, ratio) for data in photographs]
        assert min(errors) > 0 and max(errors) < 1


def test_everything_else_is_exact():
    whole = encoded(STRIPED, "JPEG")
    flawed = whole[:-2] + b"\0" * 64 + whole[-2:]  # bytes before the end marker, which Pillow forgives
    for data in (encoded(STRIPED, "BMP"), encoded(STRIPED.convert("CMYK"), "JPEG"), flawed):
        assert error(data, 4) == 0
    assert error(whole, 3) == 0


@pytest.mark.parametrize("size", [(56, 84), (28, 56)])
def test_a_frame_outlasts_the_decoding_of_the_next(size):
    files = {str(seed): encoded(picture(84, 56, seed), "JPEG") for seed in range(2)}
    files["small"] = encoded(picture(*size[::-1]), "JPEG")
    frames = load_frames(Visual("video", ("small", *files), None, (56, 84), size, (2, 2, 2), 2), files)
    for frame, name in zip(frames, ("small", *files), strict=True):
        assert frame.equal(resized(from_pillow(decode_image(files[name])), size))


def test_bad_files_are_refused_as_in_exact_decoding():
    whole = encoded(STRIPED, "JPEG")
    visual = Visual("image", ("a",), None, (601, 801), (56, 84), (1, 4, 6), 6)
    for data, reason in ((whole[:-3000], "damaged"), (encoded(picture(800, 601), "JPEG"), "another size")):
        with pytest.raises(MediaError, match=reason):
            load_frames(visual, {"a": data}, fast=True)


def test_the_key_changes_pixels_and_nothing_else():
    record = chat(("user", IMAGE), ("assistant", "a"), sizes=[STRIPED.size])
    members = {"image0": encoded(STRIPED, "JPEG")}
    fast, exact = (batch_of(tiny_encoder(max_pixels=200**2, decode=way), record, members) for way in ("fast", "exact"))
    assert fast.text.equal(exact.text) and fast.image_thw_grids.equal(exact.image_thw_grids)
    assert 0 < (fast.imgs.float() - exact.imgs).abs().mean() < 1
