"""What an export records, and what it says about itself."""

import json
import re
import shutil

import pytest
import torch
import transformers
from transformers import AutoProcessor, AutoTokenizer

from megatron_patch import api
from megatron_patch.checkpoint.descriptions import IMAGE_FILE, VIDEO_FILE, merge_patches
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.config.parse import parse_config
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.inference.chat_model import open_chat_model
from megatron_patch.models.export_files import describe_changes, write_descriptions
from megatron_patch.models.locate import locate, locate_start
from megatron_patch.models.start import open_start
from tests.data.families import family_folder, inputs_of, patch
from tests.models.tuning.peers import write_peft_adapter
from tests.released.stored import unpack
from tests.support import read_tensors, train

MEDIA = [ImageEntry("", 1120, 840), VideoEntry(("",), True, 640, 360, frames=3000, fps=25.0)]
KEYS = "train.steps=5 data.packing=false train.global_batch_size=2 optimizer.warmup_steps=0"


def exported(folder, destination, **keys):
    write_descriptions(folder, destination, inputs_of(folder, **keys).export_patches())
    return destination


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "native", "original", "smolvlm"])
def test_a_short_row_caps_no_later_stage(tmp_path, family):
    def sizes(folder, seq_length):
        return next(inputs_of(folder, seq_length=seq_length).media_plans(MEDIA))

    source = family_folder(family)
    assert sizes(exported(source, tmp_path / "export", seq_length=24), 32768) == sizes(source, 32768)
    assert family == "smolvlm" or sizes(source, 24) != sizes(source, 32768)


def test_budgets_that_the_user_set_are_exported_and_announced(tmp_path):
    source, keys = family_folder("qwen2_5_vl"), {"seq_length": 24, "max_pixels": 12544, "video_max_frames": 8}
    processor = AutoProcessor.from_pretrained(exported(source, tmp_path / "export", **keys))
    assert (processor.image_processor.size["longest_edge"], processor.video_processor.max_frames) == (12544, 8)
    images, videos, _ = describe_changes(source, inputs_of(source, **keys).export_patches())
    assert images.endswith("for images: max_pixels=12544 (was 200704)") and "max_frames=8 (was unset)" in videos
    earlier = patch(shutil.copytree(source, tmp_path / "earlier"), {IMAGE_FILE: {"size": {"max_pixels": 200704}}})
    assert "size" not in describe_changes(earlier, {IMAGE_FILE: {"size": {"shortest_edge": 4, "longest_edge": 8}}})[0]


def test_a_rate_that_the_user_set_replaces_a_number_of_frames(tmp_path):
    source = shutil.copytree(family_folder("qwen2_vl"), tmp_path / "source")
    export = exported(patch(source, {"preprocessor_config.json": {"num_frames": 6}}), tmp_path / "export", video_fps=1)
    sampler = AutoProcessor.from_pretrained(export).video_processor
    assert (sampler.num_frames, sampler.fps) == (None, 1)


@pytest.mark.parametrize(
    ("style", "holder", "header", "end"),
    [
        ("phi3-chat", None, "<|user|>", "<|end|>"),
        (None, "tokenizer_config.json", "<|im_start|>user", "<|im_end|>"),
        (None, "chat_template.jinja", "<|im_start|>user", "<|im_end|>"),
    ],
)
def test_servers_get_the_conversation_style_that_was_trained(tmp_path, style, holder, header, end):
    """The released tokenizers have their language model's template, with another system text than InternVL's."""
    source, other = shutil.copytree(family_folder("original"), tmp_path / "source"), "Qwen: {{ messages[0].content }}"
    if holder:
        patch(source, {holder: other if holder.endswith("jinja") else {"chat_template": other}})
    export = exported(source, tmp_path / "export", conversation_style=style)
    assert not inputs_of(export).export_patches()
    (export / "config.json").rename(tmp_path / "config.json")  # transformers has no class for it
    tokenizer = AutoTokenizer.from_pretrained(export)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert "InternVL" in prompt and prompt.endswith(f"{end}{header}\na{end}")
    stops = json.loads((export / "generation_config.json").read_bytes())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids(end) in stops


def test_an_earlier_releases_checkpoint_passes_on_only_the_budgets_that_were_set(tmp_path):
    def starts(name):
        config = parse_config([f"model.path={runs / name}"])
        return [inputs_of(location.files) for location in (locate_start(config), open_start(config).location)]

    runs = unpack("3382108", tmp_path) / "runs"
    assert locate(str(runs / "full"), weights=False).manifest.patches[VIDEO_FILE] == {"max_frames": 4}
    assert [each.budgets for each in starts("full")] == [inputs_of(tmp_path / "models/qwen3").budgets] * 2
    assert [each.settings.tiling.max_tiles for each in starts("internvl")] == [4, 4]


def test_a_branch_takes_over_an_untied_head_but_no_budget():
    untying = {"tie_word_embeddings": False, "llm_config": {"tie_word_embeddings": False}}
    origin = {"config.json": untying | {"max_dynamic_patch": 2}, IMAGE_FILE: {"max_pixels": 6272}}
    assert merge_patches(origin, own := {VIDEO_FILE: {"fps": 1}}) == own | {"config.json": untying}


def test_an_adapter_keeps_its_tokenizers_code_and_not_the_models(noisy_models, tmp_path):
    base = shutil.copytree(noisy_models("qwen2_5_vl"), tmp_path / "base")
    write_peft_adapter(base, tmp_path / "theirs", target_modules=["q_proj"])
    code = {
        "config.json": {"AutoModel": "modeling.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["words.A", None]},
    }
    patch(base, {name: {"auto_map": entries} for name, entries in code.items()} | {"modeling.py": "", "words.py": ""})
    api.convert(str(tmp_path / "theirs"), ours := tmp_path / "ours", adapter=True)
    assert [file.name for file in ours.glob("*.py")] == ["words.py"] and not (ours / "config.json").exists()


@pytest.fixture(scope="module")
def timid_run(noisy_models, chat_shards, tmp_path_factory):
    """Its steps are smaller than bf16 can show."""
    folder = tmp_path_factory.mktemp("timid")
    start = shutil.copytree(noisy_models("qwen2_5_vl", torch.bfloat16), folder / "start")
    train(start, chat_shards, folder / "run", f"{KEYS} optimizer.lr=1e-5")
    return folder / "run"


def lost_share(start, exact, rounded):
    start, exact, rounded = (
        torch.cat([tensor.flatten().double() for _, tensor in sorted(read_tensors(folder).items())])
        for folder in (start, exact, rounded)
    )
    return ((rounded - exact).norm() / (exact - start).norm()).item()


def noted_share(capsys):
    found = re.search(r"rounding to bfloat16 .*?(\d+)%.*--dtype float32", capsys.readouterr().out)
    return found and int(found[1]) / 100


def test_an_update_that_rounding_loses_is_noted_with_or_without_the_start_model(timid_run, tmp_path, capsys):
    start = timid_run.with_name("start")
    api.convert(str(timid_run), tmp_path / "exact", "float32")
    assert noted_share(capsys) is None
    api.convert(str(timid_run), tmp_path / "rounded")
    assert noted_share(capsys) == pytest.approx(lost_share(start, tmp_path / "exact", tmp_path / "rounded"), abs=0.05)

    before, after = read_tensors(start), read_tensors(tmp_path / "rounded")
    unchanged = torch.cat([(after[name] == value).flatten() for name, value in before.items()]).float().mean()
    aside = start.rename(tmp_path / "aside")
    api.convert(str(timid_run), tmp_path / "alone")
    aside.rename(start)
    assert 0.1 < noted_share(capsys) <= unchanged


@pytest.mark.parametrize(("keys", "noted"), [("lora.rank=4 optimizer.lr=5e-5", True), ("optimizer.lr=3e-2", False)])
def test_only_a_loss_of_over_a_tenth_is_noted(noisy_models, chat_shards, tmp_path, capsys, keys, noted):
    start = shutil.copytree(noisy_models("qwen2_5_vl", torch.bfloat16), tmp_path / "start")
    train(start, chat_shards, tmp_path / "run", f"{KEYS} {keys}")
    api.convert(str(tmp_path / "run"), tmp_path / "exact", "float32")
    share = lost_share(start, tmp_path / "exact", tmp_path / "run/hf")
    assert (share > 0.1) == noted
    for name in ("with the start", "without it"):
        api.convert(str(tmp_path / "run"), tmp_path / name)
        assert noted_share(capsys) == (pytest.approx(share, abs=0.05) if noted else None)
        shutil.rmtree(start, ignore_errors=True)


def test_an_export_says_where_it_came_from_and_no_more(timid_run, tmp_path):
    checkpoint = shutil.copytree(locate(str(timid_run), weights=True).folder, tmp_path / "moved")
    api.convert(str(checkpoint), tmp_path / "again")
    for name in ("README.md", "provenance.json"):
        assert (tmp_path / "again" / name).read_bytes() == (timid_run / "hf" / name).read_bytes()

    manifest = Manifest.read(checkpoint)
    private = {"data.path": "https://me:secret@host/home/me/rows.jsonl?key=secret", "run.wandb_project": "secret"}
    manifest.training |= {"keys": private | {"optimizer.lr": 1e-4}, "metrics": {"loss": 1.5}}
    del manifest.training["provenance"]  # as earlier releases wrote it
    manifest.write(checkpoint)
    api.convert(str(checkpoint), export := tmp_path / "export")
    facts = json.loads((export / "provenance.json").read_bytes())
    assert facts.pop("versions")["transformers"] == transformers.__version__
    assert facts.pop("base_models") == [{"name": "start", "fingerprint": manifest.training["fingerprint"]}]
    assert facts.pop("datasets") == [{"name": "rows.jsonl", "use": "training"}]
    origin = {"task": "chat", "base": "start", "data": "rows.jsonl", "step": 5, "samples": 10}
    assert facts == origin | {"keys": {"optimizer.lr": 1e-4}, "metrics": {"loss": 1.5}}
    card = (export / "README.md").read_text()
    assert "made from start" in card and "rows.jsonl" in card and "secret" not in card and "/" not in card


def test_an_export_is_shown_the_same_wherever_it_lies(timid_run, tmp_path):
    copy = shutil.copytree(timid_run / "hf", tmp_path / "copy")
    here, there = (open_chat_model(str(each), torch.float32, torch.device("cpu")) for each in (timid_run / "hf", copy))
    assert here.data == there.data
