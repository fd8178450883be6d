"""Writes annotation files, and reads shards back with tarfile alone."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import yaml
from PIL import Image

from megatron_patch.data.record import Record
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.sources.reading import Columns, Reading

GOOD_ROW = {"question": "Why?", "answer": "Because."}


def picture(width=8, height=6, format="PNG", **options):
    data = io.BytesIO()
    Image.linear_gradient("L").resize((width, height)).convert("RGB").save(data, format, **options)
    return data.getvalue()


def add_pictures(folder):
    """a.png, b.png and c.png, which are 10, 20 and 30 pixels wide."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, width in zip("abc", (10, 20, 30), strict=True):
        (folder / f"{name}.png").write_bytes(picture(width))


def write_rows(path, rows):
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    text = "\n".join(lines) + "\n" if path.suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
    path.write_text(text, encoding="utf-8")
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def read_samples(root, split="train"):
    samples = {}
    for shard in yaml.safe_load((root / ".nv-meta/split.yaml").read_text())["split_parts"][split]:
        with tarfile.open(root / shard) as tar:
            for member in tar:
                key, name = member.name.split(".", 1)
                samples.setdefault(key, {})[name] = tar.extractfile(member).read()
    return list(samples.values())


def read_records(root, split="train"):
    return [Record.from_json(json.loads(sample["json"])) for sample in read_samples(root, split)]


def read_rejections(root):
    return [json.loads(line) for line in (root / "rejected.jsonl").read_bytes().splitlines()]


def shard_files(folder, *inputs, media_roots=(), columns=None, bit_depth=None, **options):
    """Shards in this process into a new folder, and returns that folder and the report."""
    out = Path(tempfile.mkdtemp(dir=folder))
    reading = Reading(media_roots, columns or Columns(), bit_depth)
    return out, write_dataset(inputs, out, reading=reading, **{"workers": 0, "progress": False, **options})


def records_of(folder, *rows, **options):
    out, _ = shard_files(folder, write_rows(folder / "rows.jsonl", rows), **options)
    return read_records(out)


def rejection_of(folder, row):
    out, _ = shard_files(folder, write_rows(folder / "rows.jsonl", [GOOD_ROW, row]), max_rejected=1)
    (rejection,) = read_rejections(out)
    assert rejection["row"] == 2
    return rejection


def spell(record):
    """A record on one line, with each image and video shown by its width: `user: [10]Who? | assistant: Me.`"""
    media = {"image": iter(record.images), "video": iter(record.videos)}

    def part(value):
        if isinstance(value, str):
            return value
        return f"[{'video ' * (value.modality == 'video')}{next(media[value.modality]).width}]"

    text = " | ".join(f"{turn.role}: {''.join(map(part, turn.parts))}" for turn in record.turns)
    assert not any(list(left) for left in media.values())
    return text
