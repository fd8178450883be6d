"""`verify` must fail when a mapping, a template, a label or a pixel is wrong, and only then."""

import dataclasses
import shutil

import pytest
import torch
from PIL import Image

from megatron_patch.families.qwen2_vl import budgets
from megatron_patch.families.qwen2_vl import inputs as qwen_inputs
from megatron_patch.models import inputs
from megatron_patch.models.common import stack
from megatron_patch.models.common.mapping import renamed
from megatron_patch.models.decoders import DECODERS, INTERNLM2
from megatron_patch.models.family import family_of
from megatron_patch.tasks.chat import template, tokens
from tests.data.families import patch
from tests.data.samples import exchange, picture, write_video
from tests.inspection.pages import write_rows
from tests.verification.test_parity import verify

LAYER = "decoder.layers.1."
TOWER_NORMS = ("tower.blocks.layers.0.input_layernorm.weight", "tower.blocks.layers.0.pre_mlp_layernorm.weight")
DECODER_NORMS = (LAYER + "input_layernorm.weight", LAYER + "pre_mlp_layernorm.weight")
TWO_LAYERS = ("decoder.layers.0.mlp.linear_fc2.weight", LAYER + "mlp.linear_fc2.weight")
SCALES = ("tower.blocks.layers.0.self_attn_bda.scale", "tower.blocks.layers.0.mlp_bda.scale")
TABLES = ("embedding.word_embeddings.weight", "output_layer.weight")
PROJECTOR = ("tower.projector.mlp.linear_fc1.bias", "tower.projector.mlp.linear_fc2.bias")
SMALL = "data.max_tiles=1 data.video_max_frames=4"


def swap_rows(monkeypatch, model, keys):
    """In every table that the family builds, the two Megatron tensors take each other's source."""
    family = family_of(model)
    build = family.build_mapping

    def swapped(architecture):
        mapping = build(architecture)
        if getattr(architecture, "original", False) != ("internvl_chat" in (model / "config.json").read_text()):
            return mapping  # a fault in both of InternVL's tables would be found for the wrong reason
        one, other = (next(iter(rule.sources)) for rule in mapping.rules if rule.key in keys)
        rules = renamed(mapping.rules, lambda name: {one: other, other: one}.get(name, name))
        return dataclasses.replace(mapping, rules=rules)

    monkeypatch.setattr(family, "build_mapping", swapped)


@pytest.mark.parametrize(
    ("family", "keys", "settings"),
    [
        ("qwen2_vl", TOWER_NORMS, ""),
        ("qwen2_5_vl", DECODER_NORMS, ""),
        ("qwen3_vl", TWO_LAYERS, "lora.rank=2"),
        ("idefics3", TOWER_NORMS, "data.max_tiles=1"),
        ("smolvlm", TABLES, SMALL),
        ("internvl", SCALES, SMALL),
        ("internvl_chat", SCALES, SMALL),
        ("internvl_chat", PROJECTOR, SMALL),
        ("internvl_chat", TABLES, SMALL),
        ("internvl_chat", DECODER_NORMS, f"{SMALL} lora.rank=2"),
        ("internvl_chat", TOWER_NORMS, f"{SMALL} model.init=random"),
    ],
)
def test_two_swapped_rows_of_a_mapping_fail(noisy_models, monkeypatch, family, keys, settings):
    model = noisy_models(family)
    swap_rows(monkeypatch, model, keys)
    verdict = verify(model, settings, 1)
    assert verdict.errors.worst > 1e-2 and not verdict.passed and "FAIL" in str(verdict)


@pytest.mark.parametrize("fault", [{"mlp_input": ("feed_forward.w3", "feed_forward.w1")}, {"grouped_qkv": False}])
def test_a_wrong_table_for_internlm2_fails(noisy_models, monkeypatch, fault):
    names = dataclasses.replace(INTERNLM2.layer_names, **fault)
    monkeypatch.setitem(DECODERS, "internlm2", dataclasses.replace(INTERNLM2, layer_names=names))
    model = noisy_models("internvl_chat", language="internlm2", tower="layer_norm", tie_word_embeddings=False)
    assert verify(model, SMALL, 1).errors.worst > 1e-2


@pytest.fixture
def rows(tmp_path):
    picture(90, 60).save(tmp_path / "a.jpg")
    write_video(tmp_path / "v.mp4", [picture(64, 64, seed) for seed in range(30)])
    return write_rows(
        tmp_path / "rows.jsonl",
        [
            exchange("<image>Who?", "Me", images=["a.jpg"]),
            exchange("<video>When?", "Now", videos=["v.mp4"]),
            *(exchange(f"Row {number}", "Yes") for number in range(30)),
        ],
    )


def blue_for_red(monkeypatch):
    load = qwen_inputs.load_frames
    monkeypatch.setattr(qwen_inputs, "load_frames", lambda *given: [frame.flip(0) for frame in load(*given)])


def first_frames(monkeypatch):
    monkeypatch.setattr(budgets.Budgets, "_spread", lambda self, wanted, total: tuple(range(int(wanted))))


def another_template(monkeypatch):
    read = inputs.read_template
    monkeypatch.setattr(inputs, "read_template", lambda *given: "Hello" + read(*given))


def no_end_label(monkeypatch):
    find = template.ChatTemplate._answer_end
    monkeypatch.setattr(template.ChatTemplate, "_answer_end", lambda *given: find(*given) - len("<|im_end|>"))


def all_text_labelled(monkeypatch):
    encode = tokens.TextTokenizer._encode_text
    monkeypatch.setattr(
        tokens.TextTokenizer,
        "_encode_text",
        lambda self, tokenizer, text, _: encode(self, tokenizer, text, [(0, 999, 1)]),
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (blue_for_red, "rows.jsonl row 1 (id 1): pixel_values differs"),
        (first_frames, "rows.jsonl row 2 (id 2): pixel_values_videos differs"),
        (another_template, "from token 0 on we have 'Hello"),
        (no_end_label, "'<|im_end|>', is not trained, but should be"),
        (all_text_labelled, "must not be trained"),
    ],
)
def test_a_wrong_input_fails_though_the_gradients_agree(noisy_models, rows, monkeypatch, fault, message):
    fault(monkeypatch)
    verdict = verify(noisy_models("qwen2_vl"), f"data.path={rows}", 1, layers=1)
    assert verdict.errors.worst < 1e-5 and not verdict.passed
    assert message in str(verdict) and "the inputs differ" in str(verdict)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "internvl_chat", "smolvlm"])
def test_sound_rows_of_every_kind_pass_and_what_is_not_compared_is_named(noisy_models, tmp_path, family):
    turned = Image.Exif()
    turned[274] = 6
    picture(90, 60).save(tmp_path / "turned.jpg", exif=turned)
    Image.new("RGBA", (60, 60), (255, 0, 0, 90)).save(tmp_path / "clear.png")
    write_video(tmp_path / "v.mp4", [picture(64, 64, seed) for seed in range(30)])
    objects = {"ref": ["it"], "bbox": [[1, 2, 30, 40]]}
    rows = [
        exchange("<image><image>Find it", "<ref-object><bbox>", images=["turned.jpg", "clear.png"], objects=objects),
        exchange("Is <image> in <video>?", " 7\n", images=["turned.jpg"], videos=["v.mp4"]),
        exchange("<video>Who?", "Me", videos=[["turned.jpg"] * 4]),
        {"system": "Be brief.", "query": "And?", "response": "No", "history": [["Hi", "Hello"]]},
        {"image": "turned.jpg", "question": "What?", "answers": ["A", "B"]},
        {"image": "turned.jpg", "caption": "A picture"},
        {"text": "Once upon a time"},
        exchange("Say <|endoftext|>", "No"),
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    verdict = verify(noisy_models(family), f"data.path={data}", 1, layers=1)
    assert verdict.passed, str(verdict)
    assert verdict.inputs.compared == (5 if family == "internvl_chat" else 7), str(verdict)
    assert "spells <|endoftext|>" in str(verdict) and "transparent" in str(verdict)


def test_a_model_whose_export_transformers_could_not_feed_fails(noisy_models, tmp_path, monkeypatch):
    model = shutil.copytree(noisy_models("qwen2_vl"), tmp_path / "model")
    patch(model, {"preprocessor_config.json": {"image_processor_type": "GoneImageProcessor"}})
    monkeypatch.setattr("megatron_patch.models.export_files._with_class", lambda settings, *_: settings)
    verdict = verify(model, "", 1, layers=1)
    assert not verdict.passed and "cannot load this model's processor" in str(verdict)


def test_a_small_fault_is_not_put_down_to_rounding(noisy_models, monkeypatch):
    monkeypatch.setitem(stack.ACTIVATIONS, "quick_gelu", lambda x: x * torch.sigmoid(1.7025 * x))  # it is 1.702
    verdict = verify(noisy_models("qwen2_vl"), "parallel.pipeline=2", 2)
    (comparison,) = verdict.comparisons
    assert comparison.rounding < 1e-5 and not verdict.passed and "in fp64" in str(verdict)


def test_rows_beyond_the_references_own_rounding_are_replaced_but_never_excused(noisy_models, rows):
    verdict = verify(noisy_models("internvl_chat"), f"data.path={rows} {SMALL}", 1, layers=1, tolerance=1e-8)
    assert len({each.errors.loss for each in verdict.comparisons}) == 3 and not verdict.passed


def test_an_error_far_above_the_references_rounding_gets_no_other_rows(noisy_models, monkeypatch):
    monkeypatch.setitem(stack.ACTIVATIONS, "quick_gelu", lambda x: x * torch.sigmoid(1.7025 * x))
    assert len(verify(noisy_models("qwen2_vl"), "", 1, tolerance=1e-8).comparisons) == 1


def test_a_thinking_template_passes_unless_training_keeps_what_it_trims(noisy_models, fixtures, tmp_path):
    model = shutil.copytree(noisy_models("qwen3_vl"), tmp_path / "model")
    thinking = (fixtures / "models/Qwen3.5-0.8B/chat_template.jinja").read_text()
    patch(model, {"chat_template.json": {"chat_template": thinking}})
    rows = [
        {"query": "r", "response": "k", "history": [["q", "yes"]]},
        exchange("q", "<think>\nhm\n</think>\n\nk"),
        exchange("trailing ", "k"),
    ]
    keys = f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)} data.keep_whitespace=true"
    (difference,) = verify(model, keys, 1, layers=1).inputs.differences
    assert "row 3" in difference and "unset data.keep_whitespace" in difference


def test_the_verdict_says_when_no_inputs_were_compared(noisy_models, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [exchange("Say <|im_start|>", "No")])
    verdict = verify(noisy_models("idefics3"), f"data.path={data} model.freeze=[tower,projector]", 1, layers=1)
    assert verdict.passed and str(verdict).endswith("no row's inputs could be compared.")
