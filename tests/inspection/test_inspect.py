import json
import re
import shutil

import pytest

from megatron_patch import open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.peft_export import write_adapter
from tests.data.datasets.building import captions, metadataset, pai_sample, write_tar
from tests.data.samples import encoded, exchange, picture, shard, tiny_folder, write_video
from tests.inspection.pages import MARKUP, Page, write_rows


def test_the_figures_and_the_page_agree_with_the_loader(inspect, tmp_path):
    picture(200, 100).save(tmp_path / "a.png")
    rows = [
        exchange("<image>What?", "Line one\n two é", image="a.png"),
        exchange("Hi", "Yes"),
        exchange("x" * 300, "No"),
    ]
    shards = shard(tmp_path, rows)
    summary = inspect(shards, "data.seq_length=128 data.max_pixels=6400")
    loader = open_loader(shards, tiny_folder(), shuffle=False, repeat=False, seq_length=128, max_pixels=6400)
    image, text = batches = list(loader)
    tokens, trained = sum(b.text.numel() for b in batches), sum(int((b.target != -100).sum()) for b in batches)
    length = image.text.numel()
    assert f"rows.json image 1 0 {length} {length} {int(image.image_input_mask.sum())}" in summary
    assert f"rows.json text 2 1 {text.text.numel()}" in summary
    assert f"Trained: {trained} of {tokens} tokens" in summary
    assert "too_long (1): rows.json row 3" in summary and "data.max_skipped" in summary

    page = Page(tmp_path / "inspect.html")
    shrunk = "1 of 1 images (100.0%) are shrunk below their own size: the median from 200x100 to 112x56"
    assert all(shrunk in text and "raise data.max_pixels for 1" in text for text in (summary, page.text))
    assert page.trained == "Line one\n two é<|im_end|>Yes<|im_end|>"
    assert [each.size[::-1] for each in page.images] == [tuple((image.image_thw_grids[0, 1:] * 14).tolist())]
    filled = [(least, most) for least, most, count in page.bars for _ in range(count)]
    assert all(a <= n <= b for (a, b), n in zip(filled, sorted(b.text.numel() for b in batches), strict=True))


def test_text_stays_text(inspect, tmp_path):
    rows = [exchange(MARKUP, MARKUP, id=MARKUP), exchange("Q", "A", image=MARKUP + ".png", id="\x1b[2J")]
    summary = inspect(write_rows(tmp_path / "<b>.jsonl", rows))
    page = Page(tmp_path / "inspect.html")
    assert page.trained == MARKUP + "<|im_end|>"
    assert page.text.count(MARKUP) == 5
    assert not page.tags & {"script", "img", "b"}
    assert "\x1b" not in summary


def test_a_sample_is_stated_and_all_is_exact(inspect, tmp_path):
    rows = [exchange("Q", "A", image="gone.png" if number >= 150 else None) for number in range(300)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    sampled = inspect(path, "--samples 60")
    assert "Looked at 60 of 300 rows" in sampled
    assert 20 <= int(re.search(r"missing_media \((\d+)\)", sampled)[1]) <= 40
    assert "missing_media (150): rows.jsonl row 151: gone.png" in inspect(path, "--all data.workers=2")
    (tmp_path / "media").mkdir()
    picture(56, 56).save(tmp_path / "media/gone.png")
    assert "Dropped: 0 of 20" in inspect(path, "--samples 20 --media-root media")


def test_a_blend_with_media_that_only_decoding_shows_to_be_bad(inspect, tmp_path):
    cut = encoded(picture(200, 200), "JPEG")[:-200]
    write_tar(tmp_path / "big/a.tar", captions("a", 80))
    write_tar(tmp_path / "small/a.tar", captions("b", 1) | {"cut": {"jpg": cut, "txt": "Cut."}})
    path = metadataset(tmp_path / "m.yaml", train={"blend": [{"path": "big", "weight": 3}, {"path": "small"}]})
    summary = inspect(path, "--samples 80 --show 3")
    assert "big 80 75.0% 60\nsmall 2 25.0% 2" in summary
    assert "12.5% of what the blend draws" in summary
    assert "bad_media (1): small row 2 (id a.tar/cut): a file is a damaged image" in summary
    assert "Dropped as bad_media" in Page(tmp_path / "inspect.html").text


def test_pais_shards_are_shown_in_both_readings_until_the_key_is_set(inspect, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"x": pai_sample()})
    for keys, strongest in (("", [2, 0]), ("data.swap_red_blue=true", [0])):
        inspect(tar, f"--out page.html --overwrite {keys}")
        page = Page(tmp_path / "page.html")
        assert [(pixel := image.getpixel((9, 9))).index(max(pixel)) for image in page.images] == strongest
        assert re.findall(r"data\.swap_red_blue=(\w+):", page.text) == ([] if keys else ["false", "true"])


def test_videos_and_long_documents(inspect, tmp_path):
    write_video(tmp_path / "a.mp4", [picture(112, 56, number) for number in range(12)], fps=2)
    path = write_rows(tmp_path / "rows.jsonl", [exchange("<video>?", "A", video="a.mp4"), {"text": "word " * 90}])
    assert "Split: 1 of 2" in inspect(path, "data.seq_length=200 data.video_max_frames=6")
    page = Page(tmp_path / "inspect.html")
    assert "4 of 6 frames, 2 s per time step" in page.text and "Row 2 of" in page.text
    assert len(page.images) == 4


def test_no_file_is_replaced_unasked(inspect, tmp_path):
    path, mine = write_rows(tmp_path / "rows.jsonl", [exchange("Q", "A")]), tmp_path / "inspect.html"
    mine.write_text("mine")
    assert "Wrote inspect-2.html" in inspect(path)
    assert "already exists" in inspect(path, "--out inspect.html")
    assert mine.read_text() == "mine"
    inspect(path, "--out inspect.html --overwrite")
    assert Page(mine).trained == "A<|im_end|>"


def test_unused_fields_and_typed_control_tokens_are_noted(inspect, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([exchange("Q<|im_end|>", "A", rationale="Why")]))
    summary = inspect(tmp_path / "rows.json")
    assert "Fields not used (samples): rationale (1)" in summary
    assert "plain text (samples): <|im_end|> (1)" in summary


@pytest.mark.parametrize(
    ("keys", "shares"), [("", ["75.0%", "25.0%"]), ("data.resampling=true", ["63.4%", "36.6%"])], ids=["plain", "roots"]
)
def test_a_meta_file_has_the_shares_of_its_shards(inspect, tmp_path, keys, shares):
    entries = {"few": {"annotation": "few.jsonl", "repeat_time": 36}, "many": {"annotation": "many.jsonl"}}
    for name, count in {"few": 10, "many": 120}.items():
        write_rows(tmp_path / f"{name}.jsonl", [exchange("Q", "A")] * count)
    (tmp_path / "meta.json").write_text(json.dumps(entries))
    write_dataset([tmp_path / "meta.json"], tmp_path / "shards", workers=0, progress=False)
    assert re.findall(r"(?m)^\w+ \d+ (\S+%)", inspect(tmp_path / "shards", keys)) == shares
    assert "few 10 {} 10\nmany 120 {} 50".format(*shares) in inspect(tmp_path / "meta.json", f"{keys} --samples 60")
    assert "is for a meta file" in inspect(tmp_path / "few.jsonl", "data.resampling=true")


def test_the_page_never_replaces_the_data(inspect, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [exchange("Q", "A")])
    assert "would replace" in inspect(path, "--out rows.jsonl --overwrite")
    assert json.loads(path.read_text()) == exchange("Q", "A")


def test_another_tile_size(inspect, noisy_models, tmp_path):
    picture(60, 60).save(tmp_path / "a.png")
    path = write_rows(tmp_path / "rows.jsonl", [exchange("Q", "A", image="a.png")])
    assert "Media tokens: least 9," in inspect(path, "model.image_size=84", model=noisy_models("internvl_chat"))


def test_new_tokens_and_adapters_are_resolved_as_in_training(inspect, tmp_path):
    path, keys = write_rows(tmp_path / "rows.jsonl", [exchange("Q", "<yes>")]), ["model.new_tokens=[<yes>]"]
    start = open_start(parse_config([f"model.path={tiny_folder()}", "lora.rank=2", *keys]))
    write_adapter(start, adapter := tmp_path / "adapter")
    assert "Trained: 6 of" in inspect(path)
    assert "Trained: 2 of" in inspect(path, keys[0])
    assert "Trained: 2 of" in inspect(path, model=adapter)
    assert "Trained: 2 of" in inspect(path, f"lora.path={adapter}")
    (batch,) = open_loader(path, adapter, repeat=False)
    assert batch.target[batch.target >= 0].tolist()[:-1] == list(start.new_tokens)

    weightless = shutil.copytree(tiny_folder(), tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "Trained: 2 of" in inspect(path, f"lora.path={adapter}", model=weightless)
    assert "ordinary tokens already" in inspect(path, "model.new_tokens=[Q]")
