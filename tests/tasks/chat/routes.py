"""Energon's real loaders beside ours, on the same datasets."""

import itertools
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from megatron.energon import (
    WorkerConfig,
    get_savable_loader,
    get_train_dataset,
    get_val_dataset,
    reraise_exception,
)

from megatron_patch import ChatTaskEncoder, open_loader
from tests.data.samples import encoded, picture, tiny_folder

MARKS = [
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
    pytest.mark.timeout(120),
    pytest.mark.usefixtures("energon_workers"),
]
#: Its header can be read, so it fails only once its pixels are needed.
CUT_JPEG = encoded(picture(200, 200), "JPEG")[:900]


def worker_config(workers=0, **options):
    options = {"rank": 0, "world_size": 1, "global_error_handler": reraise_exception, **options}
    return WorkerConfig(num_workers=workers, **options)


def train_loader(path, encoder, workers=0, config=None, saving=None, **options):
    options = {"batch_size": 1, "shuffle_buffer_size": None, "max_samples_per_sequence": None, **options}
    dataset = get_train_dataset(path, task_encoder=encoder, worker_config=config or worker_config(workers), **options)
    return get_savable_loader(dataset, gc_collect_every_n_steps=0, **saving or {})


def val_loader(path, encoder, workers=0, **options):
    options = {"batch_size": 1, **options}
    dataset = get_val_dataset(path, task_encoder=encoder, worker_config=worker_config(workers), **options)
    return get_savable_loader(dataset, gc_collect_every_n_steps=0)


def documented(heading):
    """The first Python example below a heading of the manual's page on datasets."""
    section = (Path(__file__).parents[3] / "docs/datasets.md").read_text().split(heading)[1]
    return section.split("```python\n")[1].split("```")[0]


def take(loader, count):
    return list(itertools.islice(loader, count))


def content(batch):
    """Every field but Energon's own, in a form that `==` compares exactly."""
    values = {field.name: getattr(batch, field.name) for field in fields(batch) if not field.name.startswith("__")}
    return {"key": batch.__key__} | {
        name: (value.dtype, value.shape, value.numpy().tobytes()) if isinstance(value, torch.Tensor) else value
        for name, value in values.items()
    }


def by_key(batches):
    rows = {}
    for batch in batches:
        rows.setdefault(batch.__key__[0], []).append(content(batch))
    return rows


def both_routes(path, model=None, workers=0, **keys):
    """One pass on each. Asserts the same rows and skips, and returns Energon's batches and the encoder."""
    model = model or tiny_folder()
    encoder = ChatTaskEncoder.from_pretrained(model, **keys)
    batches = list(train_loader(path, encoder, workers, repeat=False, shuffle_buffer_size=3))
    ours = open_loader(path, model, shuffle=False, repeat=False, **keys)
    assert by_key(batches) == by_key(ours) != {}
    assert encoder.skipped == ours.skipped
    return batches, encoder
