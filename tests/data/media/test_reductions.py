"""What is said about images that are shown below their own size."""

import random
from types import SimpleNamespace

import pytest

from megatron_patch.config.parse import parse_config
from megatron_patch.data.media.reductions import Reduction, Reductions, reductions_of
from megatron_patch.data.record import Settings
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.shrinking import describe_shrinking
from tests.data.families import family
from tests.data.samples import IMAGE, chat, exchange, picture, shard


def found(name, sizes, settings=None, **keys):
    record = chat(("user", *[IMAGE] * len(sizes)), ("assistant", "A"), sizes=sizes, settings=settings or Settings())
    encoder = family(name, **keys)[1]
    return reductions_of(encoder, record, encoder.tokenize("key", record, random.Random(0)))


@pytest.mark.parametrize(
    ("name", "keys", "sizes", "lifted_by"),
    [
        ("qwen2_5_vl", {}, [(41, 41), (405, 405), (20, 20)], None),
        ("qwen2_5_vl", {}, [(900, 900)], ("data.max_pixels",)),
        ("qwen2_5_vl", {"seq_length": 200}, [(420, 420)], ("data.seq_length",)),
        ("qwen2_5_vl", {"seq_length": 200}, [(280, 280)] * 2, ("data.seq_length",)),
        ("qwen2_5_vl", {"seq_length": 200}, [(900, 900)], ("data.seq_length", "data.max_pixels")),
        ("native", {}, [(900, 900)], ("data.max_tiles",)),
        ("original", {}, [(112, 56), (60, 60)], None),
        ("original", {}, [(900, 900)], ("data.max_tiles",)),
        ("original", {}, [(76, 76)], ("data.min_tiles",)),
        ("original", {"settings": Settings(max_tiles=1)}, [(168, 168)], ("the meta file's max_dynamic_patch",)),
        ("smolvlm", {}, [(900, 30)], ("data.max_tiles",)),
        ("smolvlm", {"max_tiles": 36}, [(570, 300)], None),
        ("smolvlm", {"max_tiles": 36}, [(900, 300)], ()),
    ],
)
def test_the_key_is_the_one_that_limits_and_rounding_does_not_count(name, keys, sizes, lifted_by):
    assert [each and each.keys for each in found(name, sizes, **keys)] == [lifted_by] * len(sizes)


def test_the_median_and_the_worst_are_told():
    reductions = Reductions()
    reductions.add([None, *(Reduction((side, 2 * side), (50, 100), ("data.max_tiles",)) for side in (900, 70, 80))])
    reductions.add([Reduction((90, 90), (60, 60), ()), Reduction((99, 99), (50, 50), ())])
    assert reductions.lines() == [
        "5 of 6 images (83.3%) are shrunk below their own size: "
        "the median from 160x80 to 100x50, the worst from 1800x900 to 100x50",
        "To keep their detail, raise data.max_tiles for 3; no key lifts the model's own limit for 2",
    ]


def test_a_run_tells_it_from_records_and_other_encoders_say_nothing(tmp_path):
    picture(900, 900).save(tmp_path / "page.png")
    rows = [
        exchange("<image>Q", "A", image="page.png"),
        exchange("Q", "A"),
        exchange("x" * 5000, "A", image="page.png"),
    ]
    shards, task = shard(tmp_path, rows), ChatTask.__new__(ChatTask)
    task.config, task.inputs = parse_config([]), family("qwen2_5_vl")[0]
    (line,) = describe_shrinking(task, shards)
    assert line.startswith("In 3 of the 3 training samples, 1 of 1 images") and "900x900 to 448x448" in line
    task.encoder = lambda training: SimpleNamespace(tokenize=lambda *arguments: [object()])
    assert describe_shrinking(task, shards) == describe_shrinking(object(), shards) == []
