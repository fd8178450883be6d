"""A model from parts, and changes to a whole one, against the parts in transformers."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.errors import UserError
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from tests.families.internvl.building import LANGUAGE
from tests.support import assert_same_tensors, edit_json, read_tensors, rewrite_tensors, train
from tests.verification.test_parity import verify

NINE = ["<img>", "</img>", "<IMG_CONTEXT>", "<quad>", "</quad>", "<ref>", "</ref>", "<box>", "</box>"]
TEXT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_noisy(model, folder):
    model.save_pretrained(folder)
    rewrite_tensors(folder, lambda tensors: {n: t + 0.1 * torch.randn_like(t) for n, t in tensors.items()})


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    save_noisy(transformers.Dinov2Model(transformers.Dinov2Config(**sizes)), folder / "dino")
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tiny_model(folder / "qwen"))
    tokenizer.chat_template = TEXT_TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    config = transformers.LlamaConfig(**LANGUAGE | {"vocab_size": len(tokenizer), "tie_word_embeddings": True})
    save_noisy(transformers.LlamaForCausalLM(config), folder / "llama")
    return folder


def from_parts(parts):
    return f"model.vision={parts / 'dino'} model.language={parts / 'llama'} model.image_size=56"


def test_parts_are_planned_alike_without_their_weights(parts, tmp_path):
    bare = shutil.copytree(parts, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    keys = "{} lora.rank=2 data.seq_length=256"
    real, drawn = (
        api.plan_command(keys.format(from_parts(each)).split(), 1, "H100", None, False) for each in (parts, bare)
    )
    assert drawn.layouts == real.layouts and "no usable tokenizer" not in drawn.text
    (bare / "llama/tokenizer.json").unlink()
    with pytest.raises(UserError, match="bare/llama has no tokenizer"):
        api.dry_run([*from_parts(bare).split(), f"data.path={tmp_path}"])


def exported(settings, folder):
    write_huggingface(open_start(parse_config(settings.split())), folder)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def test_before_training_it_computes_what_its_parts_do(parts, tmp_path, capsys):
    model = exported(from_parts(parts), tmp_path)
    assert "embeddings.mask_token, layernorm.bias, layernorm.weight" in capsys.readouterr().err
    language = transformers.AutoModelForCausalLM.from_pretrained(parts / "llama")
    ids, vocab = torch.arange(50)[None], language.config.vocab_size
    torch.testing.assert_close(model(input_ids=ids).logits[..., :vocab], language(ids).logits)
    dino, pixels = transformers.AutoModel.from_pretrained(parts / "dino"), torch.randn(2, 3, 56, 56)
    dino.layernorm = torch.nn.Identity()
    torch.testing.assert_close(model.model.vision_tower(pixels).last_hidden_state, dino(pixels).last_hidden_state)

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert processor.tokenizer.convert_tokens_to_ids(NINE) == list(range(vocab, vocab + 9))
    table = model.get_output_embeddings().weight
    torch.testing.assert_close(table[vocab:], table[:vocab].mean(dim=0).expand(9, -1))
    content = [{"type": "image", "image": Image.new("RGB", (56, 56))}, {"type": "text", "text": "Hi"}]
    ids = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=True)[0]
    assert processor.decode(ids) == f"<|im_start|>user\n<img>{'<IMG_CONTEXT>' * 4}</img>\nHi<|im_end|>\n"
    assert model.config.image_token_id == vocab + 2


def test_it_matches_transformers_and_aligns_only_its_projector_and_new_tokens(parts, chat_shards, tmp_path):
    assert verify("null", f"{from_parts(parts)} parallel.tensor=2 data.max_tiles=2", 2).errors.worst < 1e-5
    exported(from_parts(parts), tmp_path / "start")
    frozen = "model.freeze=[tower,decoder,embeddings]"
    train("null", chat_shards, tmp_path / "run", f"{from_parts(parts)} {frozen} train.steps=1")
    train("null", chat_shards, tmp_path / "run", f"{frozen} train.steps=2")
    before, after = read_tensors(tmp_path / "start"), read_tensors(tmp_path / "run/hf")
    table = "language_model.model.embed_tokens.weight"
    assert torch.equal(before[table][:-9], after[table][:-9])
    changed = {name for name, value in before.items() if not torch.equal(value, after[name])}
    assert changed == {table, *(name for name in before if name.startswith("multi_modal_projector"))}


def test_under_lora_a_fresh_projector_trains_in_full(parts):
    config = parse_config([*from_parts(parts).split(), "lora.rank=2", "lora.targets=[all-linear]"])
    trained = plan_tuning(open_start(config), config).trained
    assert len([key for key in trained if key.startswith("tower.projector")]) == 6
    assert not any("multi_modal_projector" in key for key in trained)


def test_a_later_token_follows_the_video_mark(parts, tmp_path):
    model = exported(f"{from_parts(parts)} model.new_tokens=[<new>]", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode("</box><video><new>") == [model.config.text_config.vocab_size + n for n in (-3, -2, -1)]


def test_the_pieces_of_an_original_make_the_same_model_again(noisy_models, tmp_path):
    whole = noisy_models("internvl_chat", language="internlm2", tower="rms_norm")
    config, tensors = json.loads((whole / "config.json").read_bytes()), read_tensors(whole)

    def under(prefix):
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    for section, prefix in (("vision_config", "vision_model."), ("llm_config", "language_model.")):
        shutil.copytree(whole, tmp_path / section)
        (tmp_path / section / "config.json").write_text(json.dumps(config[section]))
        save_file(under(prefix), tmp_path / section / "model.safetensors")
    torch.save(under("mlp1."), tmp_path / "mlp.pth")
    settings = f"model.vision={tmp_path}/vision_config model.language={tmp_path}/llm_config"
    exported(f"{settings} model.projector={tmp_path}/mlp.pth data.conversation_style=Hermes-2", tmp_path / "out")
    api.convert(str(whole), tmp_path / "expected", format="transformers")
    expected, actual = read_tensors(tmp_path / "expected"), read_tensors(tmp_path / "out")
    assert_same_tensors({name: value[: len(expected[name])] for name, value in actual.items()}, expected)


@pytest.mark.parametrize("family", ["internvl", "internvl_chat"])
def test_another_tile_size_resizes_the_positions_as_transformers_does(noisy_models, tmp_path, family):
    api.convert(str(model := noisy_models(family)), tmp_path / "before", format="transformers")
    source = open_start(parse_config([f"model.path={model}", "model.image_size=84", "model.select_layer=-2"]))
    write_huggingface(source, tmp_path / "own")
    api.convert(str(tmp_path / "own"), tmp_path / "after", format="transformers")
    before, after = (transformers.AutoModel.from_pretrained(tmp_path / name) for name in ("before", "after"))
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path / "after")(
        Image.linear_gradient("L").convert("RGB"), "<IMG_CONTEXT>", return_tensors="pt"
    )
    assert inputs["pixel_values"].shape[-1] == 84
    expected = before(**inputs, vision_feature_layer=-2).last_hidden_state
    torch.testing.assert_close(after(**inputs).last_hidden_state, expected)


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


def test_parts_that_do_not_fit_are_refused(parts, noisy_models, tmp_path, capsys):
    torch.save({"0.weight": RunsCode()}, tmp_path / "code.pth")
    save_file({"0.weight": torch.ones(96)}, tmp_path / "partial.safetensors")
    wider = shutil.copytree(parts / "dino", tmp_path / "wider")
    edit_json(wider / "config.json", mlp_ratio=2)
    cases = {
        f"{from_parts(parts)} model.image_size=70": "no multiple of 28",
        f"{from_parts(parts)} model.vision={parts / 'llama'}": "model.vision has model_type llama",
        f"{from_parts(parts)} model.language={parts / 'dino'}": "has model_type dinov2",
        f"{from_parts(parts)} model.vision={wider}": "model.vision's encoder.layer.0.mlp.fc1.bias has shape",
        f"{from_parts(parts)} model.projector={tmp_path}/code.pth": "more than tensors",
        f"{from_parts(parts)} model.projector={tmp_path}/partial.safetensors": "lacks tensors .* 0.bias, 1.bias",
        f"model.path={noisy_models('qwen2_vl')} model.image_size=56": "only to InternVL",
    }
    for settings, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_start(parse_config(settings.split()))
    assert "ran" not in capsys.readouterr().out
