import json

import av
import pytest

from megatron_patch.errors import UserError
from tests.data.shards.sharding import read_records, read_samples, shard_files, spell


@pytest.mark.parametrize(
    ("name", "rows", "first"),
    [
        ("llama-factory/mllm_demo.json", 6, "user: [300]Who are they? | assistant: They're Kane and Gretzka"),
        ("qwen-vl-finetune/demo/single_images.json", 3, "user: Is the value of Favorable 38 in 2015?\n["),
        ("vqav2/questions.json", 3, "user: [640]What is this photo taken looking through?"),
    ],
)
def test_real_annotations(fixtures, tmp_path, name, rows, first):
    out, report = shard_files(tmp_path, fixtures / "data" / name)
    assert (report.read, report.written) == (rows, rows)
    assert spell(read_records(out)[0]).startswith(first)


def test_xtuners_two_forms_agree(fixtures, tmp_path):
    by_form = []
    for path in sorted((fixtures / "data/internvl").glob("*.jsonl")):
        records = read_records(shard_files(tmp_path, path)[0])
        by_form.append([(record.id, record.turns, record.images) for record in records])
    assert len(by_form[0]) == 22
    assert by_form[0] == by_form[1]


def test_real_videos_keep_their_bytes_and_rates(fixtures, tmp_path):
    path = fixtures / "data/llama-factory/mllm_video_demo.json"
    out, _ = shard_files(tmp_path, path, workers=2)
    for row, sample, record in zip(json.loads(path.read_bytes()), read_samples(out), read_records(out), strict=True):
        file, (video,) = path.parent / row["videos"][0], record.videos
        assert sample[f"video0{file.suffix}"] == file.read_bytes()
        with av.open(file) as container:
            stream = container.streams.video[0]
            assert (video.container, video.width, video.fps) == (
                True,
                stream.codec_context.width,
                float(stream.average_rate),
            )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen-vl-finetune/demo/video.json", "missing media .3.*v_7bUu05RIksU.mp4"),
        ("internvl/coco_caption.json", "coco_karpathy_train_567k.jsonl, does not exist"),
        ("internvl/internvl_1_2_finetune.json", "vision_cap100k.jsonl, does not exist"),
        ("coco/test_coco.json", "4 read, 1 written, 3 rejected"),
    ],
)
def test_real_files_that_cannot_train_say_why(fixtures, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        shard_files(tmp_path, fixtures / "data" / name)
