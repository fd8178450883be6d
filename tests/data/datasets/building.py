"""Datasets as other programs write them: tars by WebDataset, and metadata by Energon."""

import io
import json
import pickle
import tarfile

import yaml
from megatron.energon import BaseWebdatasetFactory, DefaultTaskEncoder, WorkerConfig, get_loader, get_val_dataset
from PIL import Image

from megatron_patch.data.record import Slot
from tests.data.samples import encoded, picture

PAI_YAML = {
    "__module__": "megatron_patch.data.energon.chatml",
    "__class__": "ChatMLWebdataset",
    "field_map": {"imgs": "jpgs", "videos": "videos", "conversation": "json"},
}


def png(seed=0, size=(56, 84)):
    return encoded(picture(*size, seed))


def write_tar(path, samples):
    """`samples` maps each key to its files. Text is encoded, and lists and objects become JSON."""
    return write_files(path, [(f"{key}.{n}", value) for key, files in samples.items() for n, value in files.items()])


def write_files(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, value in files:
            text = value if isinstance(value, str | bytes) else json.dumps(value)
            content = text if isinstance(text, bytes) else text.encode()
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def typed(kind, **field_map):
    return {"sample_type": {"__module__": "megatron.energon", "__class__": kind}, "field_map": field_map}


def prepare(folder, description, splits=(("train", ".*"),), **tars):
    for name, samples in tars.items():
        write_tar(folder / f"{name}.tar", samples)
    names = [f"{name}.tar" for name in tars]
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_patterns=list(splits), workers=1)
    write_yaml(folder / ".nv-meta/dataset.yaml", description)
    return folder


def captions(prefix, count):
    return {f"{prefix}{n:03d}": {"png": png(n), "txt": f"{prefix} number {n}"} for n in range(count)}


def texts(folder, count):
    """An Energon dataset with `count` train samples in two shards and two val samples, keyed by the folder's name."""
    samples = [(f"{folder.name}{n:03d}", {"txt": f"text {n}"}) for n in range(count + 2)]
    tars = {"a": samples[: count // 2], "b": samples[count // 2 : count], "val": samples[count:]}
    splits = [("train", "[ab].tar"), ("val", "val.tar")]
    return prepare(folder, typed("TextSample", text="txt"), splits, **{name: dict(each) for name, each in tars.items()})


def pai_sample(question="<image>Colour?", images=1, videos=(), intervals=()):
    """Red, stored as Pai-Megatron-Patch's converter stores it. `videos` gives each one's number of frames."""
    blue = encoded(Image.new("RGB", (56, 56), (10, 10, 250)), "JPEG", quality=100)
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "Red."}]
    return {
        "jpgs": pickle.dumps([blue] * images, protocol=4),
        "videos": pickle.dumps([[blue] * frames for frames in videos], protocol=4),
        "json": {"conversations": turns, "second_per_grid_ts": list(intervals)},
    }


def metadataset(path, **splits):
    return write_yaml(path, {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})


def read_with_energon(path, split="train"):
    config = WorkerConfig(rank=0, world_size=1, num_workers=0)
    options = {"split_part": split, "batch_size": None, "worker_config": config, "task_encoder": DefaultTaskEncoder()}
    return list(get_loader(get_val_dataset(path, **options)))


def keys_in_order(dataset, count=None, seed=None, start=0):
    positions = range(start, start + (count or len(dataset)))
    return [dataset.record(dataset.index_at(position, seed))[0] for position in positions]


def spelled(record):
    return " | ".join(
        "".join(f"[{part.modality}]" if isinstance(part, Slot) else part for part in turn.parts)
        for turn in record.turns
    )
