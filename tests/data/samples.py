"""Small media, records and datasets for the tests of the loader and the task encoder."""

import io
import json
import random
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
from PIL import Image

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.families.qwen2_vl.inputs import Qwen25VLInputs
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder

IMAGE, VIDEO = Slot("image"), Slot("video")
_SCRATCH = tempfile.TemporaryDirectory()


@cache
def tiny_folder():
    return write_tiny_model(Path(_SCRATCH.name) / "tiny", "qwen2_5_vl", initializer_range=0.2)


def tiny_inputs(**keys):
    return Qwen25VLInputs(tiny_folder(), DataConfig(**keys))


@cache
def tiny_encoder(seq_length=4096, **keys):
    return ChatTaskEncoder(tiny_inputs(seq_length=seq_length, **keys), seq_length)


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_video(path, frames, fps=10, rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", rate=Fraction(fps))
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.bit_rate = 4_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return path


def chat(*turns, kind="chat", sizes=(), **fields):
    """Each turn is (role, *parts). `sizes` are the images' widths and heights."""
    images = tuple(ImageEntry(f"image{number}", *size) for number, size in enumerate(sizes))
    return Record("id", "test.json", 1, kind, tuple(Turn(turn[0], turn[1:]) for turn in turns), images, **fields)


def messages_of(record):
    def part(value):
        return {"type": "text", "text": value} if isinstance(value, str) else {"type": value.modality}

    return [{"role": turn.role, "content": [part(value) for value in turn.parts]} for turn in record.turns]


def batch_of(encoder, record, members=None):
    """One row per piece. Without `members`, images of the record's sizes are drawn."""
    members = members or {image.member: encoded(picture(image.width, image.height)) for image in record.images}
    pieces = encoder.tokenize("key", record, random.Random(0))
    return encoder.batch([encoder.add_pixels(piece, members) for piece in pieces])


def shard(folder, rows, **options):
    folder.mkdir(exist_ok=True)
    (folder / "rows.json").write_text(json.dumps(rows))
    write_dataset([folder / "rows.json"], folder / "shards", workers=0, progress=False, **options)
    return folder / "shards"


def exchange(question, answer, **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


class ListDataset(Dataset):
    """Records in memory, keyed by their index."""

    name = "list"

    def __init__(self, records, members=None):
        self.records = records
        self.media = members or {}
        self.reads = 0

    def __len__(self):
        return len(self.records)

    def record(self, index):
        self.reads += 1
        return str(index), self.records[index]

    def members(self, index):
        return self.media[index]

    def fingerprint(self):
        return str(len(self))
