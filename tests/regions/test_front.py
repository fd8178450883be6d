import pytest
import torch
import transformers

from megatron_patch import UserError
from megatron_patch.config.parse import parse_config
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.models.tuning.selection import part_of
from megatron_patch.regions.config import CaptionerConfig, read_architecture
from megatron_patch.regions.family import RegionCaptioners
from megatron_patch.regions.front import load_encoder, patch_features
from megatron_patch.regions.keys import Design
from tests.regions import building


@pytest.mark.parametrize(("layers", "in_mixer", "trained"), [(2, 3_291_264, 3_637_632), (12, 19_086_464, 19_432_832)])
def test_parameter_counts_with_sam_and_gpt2_large(layers, in_mixer, trained):
    text = transformers.GPT2Config(n_embd=1280, n_head=20, n_layer=36)
    design = Design(mixer_layers=layers, caption_tokens=8)
    config = CaptionerConfig(design, transformers.SamConfig(), text, None, True, 18)
    mapping = RegionCaptioners("region_captioner").build_mapping(read_architecture(config))
    learning = [rule for rule in mapping.rules if part_of(rule.key, mapping) not in mapping.frozen]
    sizes = {name: torch.Size(shape).numel() for rule in learning for name, shape in rule.sources.items()}
    assert sum(size for name, size in sizes.items() if ".additional_transformer." in name) == in_mixer
    assert sum(sizes.values()) == trained


def test_everything_that_starts_random_trains_beside_an_adapter():
    config = parse_config(f"{building.parts(variant='other_encoder')} lora.rank=2".split())
    tuning = plan_tuning(source := open_start(config), config)
    trained = {part_of(tuning.host(key), source.mapping) for key in tuning.trained}
    assert trained == {"neck", "mixer", "task_tokens", "language_project", "decoder"}


@pytest.mark.parametrize("kind", ["CLIPVision", "SiglipVision", "Dinov2", "ViT", "ViTMAE"])
def test_each_encoder_gives_its_patches_in_their_places(kind):
    encoder = load_encoder(building.encoder(kind))[0]
    pixels = torch.zeros(2, 3, 21, 21)
    pixels[1, :, :7, 14:] = torch.randn(3, 7, 7, generator=torch.Generator().manual_seed(0)) * 9
    blank, marked = patch_features(encoder, pixels)
    assert blank.shape == (3, 3, 12)
    assert (marked - blank).norm(dim=-1).argmax() == 2
    source = open_start(parse_config(f"{building.parts()} regions.encoder={building.encoder(kind)}".split()))
    assert source.config.encoder_config.model_type == encoder.config.model_type


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("regions.mixer=roi_pool", "regions.caption_tokens has no effect with regions.mixer=roi_pool"),
        ("regions.mixer=split regions.sam_tokens=input", "regions.sam_tokens has no effect"),
        ("regions.encoder={language}", "regions.encoder has model_type gpt2"),
        ("model.language={encoder}", "dinov2"),
        ("model.image_size=64", "applies only to InternVL"),
    ],
)
def test_parts_and_options_that_do_not_fit_are_refused(settings, message):
    settings = settings.format(language=building.language(), encoder=building.encoder())
    with pytest.raises(UserError, match=message):
        open_start(parse_config(f"{building.parts()} {settings}".split()))
