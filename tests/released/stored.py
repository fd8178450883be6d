"""What each release wrote, for any test to unpack. `freeze.py` made the files, and they are never made again.

shards/chat       images, video, several turns, VQA and documents, with a validation split
shards/captions   a second dataset, which blend.yaml mixes with the first
shards/objects    from format 2: boxes, points, reasoning and a clip
shards/repeated   from format 2: a meta file's datasets, one of them repeated
shards/regions    from format 2: boxes with phrases and masks, which regions.yaml mixes with chats
source/           the annotations and media of all these
models/           the tiny models that the runs began from; models/chat reads any chat shards
converted/        models/chat as a Megatron checkpoint
runs/             half-finished runs, whose paths start from the unpacked folder
"""

import json
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
#: The commit that released each format version.
RELEASES = {1: "b8c6f47", 2: "3382108"}


def unpack(release, folder):
    """Puts a copy of the files of `release`, a commit, in `folder`, and returns that. Their times are new."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter=lambda member, to: tarfile.data_filter(member, to).replace(mtime=None))
    return Path(folder)


def expected(release):
    """What the release's own code made of its files: `shards`, `exports`, and `runs` with their `arguments`."""
    return json.loads((HERE / f"{release}.json").read_text())
