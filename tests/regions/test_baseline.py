import os
import shutil
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from megatron_patch.errors import UserError
from megatron_patch.regions.captioning.baseline import DESCRIBE, Baseline, load_segmenter, tight_box
from megatron_patch.regions.front import load_encoder
from tests.regions import building

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 600, 3), dtype=np.uint8))
BOXES = [(10, 5, 40, 30), (100, 0, 170, 40), (300, 10, 330, 20)]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SIZES, "image_size": 16, "patch_size": 8, "initializer_range": 0.5}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "is", "this", "describe", "the", "in", "image", "?", "."]


def masks_of(boxes):
    """Each fills its box but for a hole."""
    masks = np.zeros((len(boxes), IMAGE.height, IMAGE.width), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = True
        mask[top + 1 : bottom - 1, left + 1 : right - 1] = False
    return masks


def saved(folder, model_class, config):
    torch.manual_seed(0)
    model_class(config=config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate([*WORDS, *string.ascii_lowercase])}
    return transformers.BertTokenizer(vocab=vocabulary), transformers.BlipImageProcessor(size=16)


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    ids = {"bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    text = {**SIZES, **ids, "vocab_size": 40, "encoder_hidden_size": 16, "initializer_range": 0.5}
    config = transformers.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.5)
    tokenizer, images = saved(folder, transformers.BlipForConditionalGeneration, config)
    transformers.BlipProcessor(images, tokenizer).save_pretrained(folder)
    return folder


def plain_captioner(folder):
    """One crop at a time, as the model's own documentation does it."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def caption(crop, question=None):
        if processor.chat_template:
            content = [{"type": "image"}, {"type": "text", "text": question or DESCRIBE}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            inputs = processor(images=[crop], text=[text], return_tensors="pt")
            start = inputs["input_ids"].shape[1]
        else:
            inputs = processor(images=crop, text=question, return_tensors="pt")
            start = inputs["input_ids"].shape[1] - 1 if question else 0
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)
        return processor.decode(ids[0, start:], skip_special_tokens=True).strip()

    return caption


@pytest.mark.parametrize("kind", ["blip", "chat"])
def test_one_and_two_passes_equal_the_plain_captioner(kind, blip, noisy_models):
    folder = blip if kind == "blip" else noisy_models("qwen2_vl")
    caption, masks = plain_captioner(folder), masks_of(BOXES)
    expected = [caption(IMAGE.crop(box)) for box in BOXES]
    assert len(set(expected)) > 1
    assert Baseline(str(folder), "cpu").describe(IMAGE, masks, max_new_tokens=5) == expected

    expected = []
    for mask, box in zip(masks, BOXES, strict=True):
        alone = Image.fromarray(np.where(mask[..., None], IMAGE, np.uint8(255))).crop(box)
        name = " ".join("".join(c for c in caption(alone, "What is this?") if c not in string.punctuation).split())
        expected.append(caption(IMAGE.crop(box), f"Describe the {name or 'region'} in the image."))
    baseline = Baseline(str(folder), "cpu", two_pass=True)
    assert baseline.describe(IMAGE, masks, max_new_tokens=5) == expected
    assert len(baseline.describe(IMAGE, masks_of([(0, 0, 0, 0), (0, 7, 600, 8)]), max_new_tokens=1)) == 2


def test_a_captioner_that_takes_no_text(tmp_path):
    decoder = transformers.GPT2Config(vocab_size=40, bos_token_id=2, eos_token_id=3, initializer_range=0.5, **SIZES)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), decoder, decoder_start_token_id=2, pad_token_id=0
    )
    for part in saved(tmp_path, transformers.VisionEncoderDecoderModel, config):
        part.save_pretrained(tmp_path)
    assert all(Baseline(str(tmp_path), "cpu").describe(IMAGE, masks_of(BOXES), max_new_tokens=3))
    with pytest.raises(UserError, match="cannot make two passes"):
        Baseline(str(tmp_path), "cpu", two_pass=True)
    decoder.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="gpt2 model, which does not write text about images"):
        Baseline(str(tmp_path), "cpu")


def test_incomplete_downloads_are_named(blip, tmp_path):
    loaders = {
        blip: lambda folder: Baseline(str(folder), "cpu"),
        building.sam(): lambda folder: load_segmenter(str(folder), torch.device("cpu")),
        building.encoder(): load_encoder,
    }
    for number, (whole, load) in enumerate(loaders.items()):
        os.truncate(shutil.copytree(whole, folder := tmp_path / str(number)) / "model.safetensors", 100)
        with pytest.raises(UserError, match=f"Cannot load .*{folder}"):
            load(folder)
    shutil.copytree(blip, tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="has no tokenizer"):  # or every caption would be empty
        Baseline(str(tmp_path / "mute"), "cpu")


def test_tight_boxes():
    given = [(10, 5, 40, 30), (0, 0, 0, 0), (7, 7, 8, 8), (599, 39, 600, 40)]
    assert list(map(tight_box, masks_of(given))) == [(10, 5, 40, 30), (0, 0, 2, 2), (7, 7, 9, 9), (598, 38, 600, 40)]


def test_more_tokens_than_the_captioner_has_positions_are_refused(blip):
    with pytest.raises(UserError, match="room for 511 new tokens"):
        Baseline(str(blip), "cpu").describe(IMAGE, masks_of(BOXES), max_new_tokens=10**18)
