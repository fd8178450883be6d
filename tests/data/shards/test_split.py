import base64
import random

import pytest

from megatron_patch.data.shards.media import digest_of
from megatron_patch.data.shards.split import Holdout
from megatron_patch.data.sources.row import Source
from megatron_patch.errors import UserError
from tests.data.samples import encoded, picture, write_video
from tests.data.shards.sharding import GOOD_ROW, add_pictures, read_samples, shard_files, write_rows


def held_out(rows, fraction):
    """Each row is given as the numbers of its images."""
    holdout = Holdout([Source("rows.json", iter(()))], fraction)
    for number, images in enumerate(rows):
        holdout.add(0, number, [digest_of(b"%d" % image) for image in images])
    return holdout.choose().tolist()


def test_no_medium_is_in_both_splits_whatever_it_is_called(tmp_path):
    rows = []
    for n in range(20):
        image = encoded(picture(16, 16, n))
        for name in (f"{n}.png", f"copy{n}.png"):
            (tmp_path / name).write_bytes(image)
        write_video(tmp_path / f"{n}.mp4", [picture(16, 16, n)] * 2)
        rows += [{"image": f"{n}.png", **GOOD_ROW}, {"image": f"copy{n}.png", "caption": "A"}, GOOD_ROW]
        rows += [{"image": f"data:image/png;base64,{base64.b64encode(image).decode()}", **GOOD_ROW}]
        rows += [{"image": f"{n}.png", "regions": [{"box": [0, 0, 8, 8], "phrases": ["a"]}]}]
        rows += [{"video": [f"{n}.png"] * 2, **GOOD_ROW}] + [{"video": f"{n}.mp4", **GOOD_ROW}] * 2
    random.Random(0).shuffle(rows)
    out, report = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), val_fraction=0.25)
    train, val = (
        {content for sample in read_samples(out, split) for name, content in sample.items() if name != "json"}
        for split in ("train", "val")
    )
    assert report.train + report.val == 160 and abs(report.val - 40) <= 3
    assert val and not train & val and len(train | val) == 40


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_overlap_stay_together_and_the_share_holds(seed):
    chance = random.Random(seed)
    rows = [[chance.randrange(1000)] for _ in range(3000)] + [[-1]] * 2000 + [[]] * 700
    rows += [chance.sample(range(1000), 2) for _ in range(300)]  # each joins images that were seen long before
    chosen = held_out(rows, 0.1)
    train, val = ({n for row, out in zip(rows, chosen, strict=True) if out == side for n in row} for side in (0, 1))
    assert len(val) > 50 and not train & val
    assert abs(sum(chosen) - 600) <= 3


def test_few_images_still_give_both_splits_and_one_is_refused(tmp_path):
    assert held_out([[0]] * 30 + [[1]] * 50 + [[2]] * 20, 0.01) == [False] * 80 + [True] * 20
    add_pictures(tmp_path)
    rows = [{"images": [f"{name}.png" for name in names], **GOOD_ROW} for names in ("a", "b", "c", "ab", "bc")]
    with pytest.raises(UserError, match="all 5 are joined"):
        shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), val_fraction=0.2)
