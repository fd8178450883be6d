from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.listing import listed_in
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.record import Settings
from megatron_patch.data.run_shards import run_dataset
from megatron_patch.data.shards.format import MARKER_NAME, read_marker
from megatron_patch.errors import UserError
from tests.data.datasets.building import metadataset
from tests.data.shards.sharding import add_pictures, read_records, shard_files, spell, write_json, write_rows


def meta_file(folder, **datasets):
    """Each dataset is given as its number of rows and its settings."""
    entries = {}
    for name, (count, settings) in datasets.items():
        write_rows(folder / f"{name}.jsonl", [{"id": f"{name}{n}", "text": "x"} for n in range(count)])
        entries[name] = {"root": "", "annotation": f"{name}.jsonl", "length": 1, **settings}
    return write_json(folder / "meta.json", entries)


def drawn(dataset, positions):
    return [dataset.record(dataset.index_at(position, seed=1))[1] for position in positions]


@dataclass(frozen=True)
class Piece:
    id: str
    counts: dict
    length: int = 1
    shrunk: bool = False


class IdEncoder:
    """A task that is not chat: a batch is the ids of its samples."""

    def tokenize(self, key, record, rng):
        return [Piece(record.id, {record.source: 1})]

    def add_pixels(self, piece, members):
        return piece.id

    def pack_selected_samples(self, samples):
        return samples[0]

    def collate(self, samples):
        return samples


def steps(dataset, count, state=None):
    train = TrainConfig(steps=count, global_batch_size=8, micro_batch_size=8, seed=1)
    with closing(StepLoader(dataset, IdEncoder(), DataConfig(workers=0), train, dp_rank=0, dp_size=1)) as loader:
        if state:
            loader.load_state_dict(state)
        return [loader.next_step() for _ in range(count)], loader.state_dict()


def test_repeat_time_keeps_the_first_lines_or_repeats_without_storing_twice(tmp_path):
    path = meta_file(
        tmp_path,
        text=(10, {"repeat_time": 0.35, "max_dynamic_patch": 6}),
        caption=(2, {"repeat_time": 3, "data_augment": True}),
        unused=(1, {"repeat_time": 0}),
    )
    out, report = shard_files(tmp_path, path)
    assert len(read_records(out)) == 5
    assert "Datasets in train: text 3, caption 2 x 3.\nRows left out by repeat_time: 7." in report.summary()
    dataset = open_dataset(out, "train")
    for first in (0, 9):
        records = drawn(dataset, range(first, first + len(dataset)))
        assert Counter(r.id for r in records) == {"text0": 1, "text1": 1, "text2": 1, "caption0": 3, "caption1": 3}
    settings = {record.source: record.settings for record in records}
    assert settings == {"text.jsonl": Settings(max_tiles=6), "caption.jsonl": Settings(augment=True)}


def test_validation_rows_are_never_repeated_or_trained_on(tmp_path):
    path = meta_file(tmp_path, a=(12, {"repeat_time": 4}), b=(0, {"annotation": "a.jsonl"}))
    out, _ = shard_files(tmp_path, path, val_fraction=0.25)
    assert read_marker(out)["format_version"] == 2
    train, val = (open_dataset(out, split) for split in ("train", "val"))
    assert {name: len(part) for name, part in val.parts().items()} == {"a": 3, "b": 3}
    trained, held_out = ({record.id for record in drawn(each, range(len(each)))} for each in (train, val))
    assert (len(train), len(trained), len(trained | held_out), len(held_out)) == (45, 9, 12, 3)
    sliced = metadataset(tmp_path / "m.yaml", train={"path": out.name, "subset": {"range": ["0%", "90%"]}})
    with pytest.raises(UserError, match="repeats datasets"):
        open_dataset(sliced, "train")
    (out / MARKER_NAME).write_text((out / MARKER_NAME).read_text().replace('"samples": 9', '"samples": 7'))
    with pytest.raises(UserError, match="do not add up"):
        open_dataset(out, "train")


def test_resampling_draws_by_the_square_root_after_repetition_and_resumes_exactly(tmp_path):
    out, _ = shard_files(tmp_path, meta_file(tmp_path, a=(100, {}), b=(10, {"repeat_time": 1000})))
    dataset = open_dataset(out, "train", DataConfig(resampling=True))
    assert (len(dataset), dataset.shares()) == (10_100, pytest.approx({"a": 1 / 11, "b": 10 / 11}))
    whole, _ = steps(dataset, 88)
    ids = [each for step in whole for each in step.batches[0]]
    assert len({each for each in ids if each.startswith("a")}) == 64
    assert sum((Counter(step.counts) for step in whole), Counter()) == {"a.jsonl": 64, "b.jsonl": 640}
    _, state = steps(dataset, 5)
    assert steps(open_dataset(out, "train", DataConfig(resampling=True)), 6, state)[0] == whole[5:11]
    with pytest.raises(UserError, match="fingerprint"):
        steps(open_dataset(out, "train"), 1, state)
    with pytest.raises(UserError, match=r"data\.resampling is for a meta file"):
        open_dataset(shard_files(tmp_path, tmp_path / "b.jsonl")[0], "train", DataConfig(resampling=True))


def test_a_run_shards_once_and_notices_a_changed_meta_file_or_dataset(tmp_path):
    config, notes = DataConfig(path=str(meta_file(tmp_path, a=(2, {})))), [None]

    def dataset(resuming):
        return open_dataset(
            run_dataset(*listed_in(config), tmp_path / "shards", notes[-1], notes.append, resuming).path, "train"
        )

    assert len(dataset(resuming=False)) == len(dataset(resuming=True)) == 2
    assert len(notes) == 2
    for changed in ((3, {}), (2, {"repeat_time": 2})):
        meta_file(tmp_path, a=changed)
        with pytest.raises(UserError, match="cannot resume on other data"):
            dataset(resuming=True)
    assert len(dataset(resuming=False)) == 4


def test_listed_rows_follow_internvls_rules(tmp_path):
    add_pictures(tmp_path / "media")
    turns = [{"from": role, "value": text} for role, text in (("gpt", "Hi."), ("human", "Q"), ("gpt", "A"))]
    write_rows(tmp_path / "rows.jsonl", [{"image": "a.png", "video": "gone.mp4", "conversations": turns}])
    path = write_json(tmp_path / "meta.json", {"a": {"root": "media/", "annotation": "rows.jsonl"}})
    out, report = shard_files(tmp_path, path)
    assert spell(read_records(out)[0]) == "user: [10]Q | assistant: A"
    assert report.changes == {"leading gpt turns left out": 1, "videos left out beside an image": 1}


def test_xtuners_files_shard_through_a_meta_file(fixtures, tmp_path):
    root = fixtures / "data/internvl"
    entries = {
        file.stem: {"root": str(root), "annotation": str(file), "data_augment": False, "repeat_time": number}
        for number, file in enumerate(sorted(root.glob("*.jsonl")), 1)
    }
    out, report = shard_files(tmp_path, write_json(tmp_path / "meta.json", entries))
    assert (report.train, report.rejected, len(open_dataset(out, "train"))) == (44, 0, 66)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repeat_time": 1.5}, "`a`: repeat_time is 1.5"),
        ({"repeat_time": -1}, "`a`: repeat_time is -1"),
        ({"repeat_time": 0.1}, "keeps none of the 2 rows"),
        ({"repeat_time": 0}, "every dataset"),
        ({"sample_ratio": 0.5}, "`a`: sample_ratio is 0.5"),
        ({"max_dynamic_patch": 0}, "`a`: max_dynamic_patch is 0"),
        ({"data_augment": "often"}, "`a`: data_augment is 'often'"),
        ({"repeat_times": 2}, "Did you mean repeat_time"),
        ({"root": "s3://bucket/"}, "not downloaded"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        shard_files(tmp_path, meta_file(tmp_path, a=(2, settings)))
