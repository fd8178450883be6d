"""The page of a comparison, with the pictures of the rows that it shows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from megatron_patch.data.browsing import Sample
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.media.video import decode_frames
from megatron_patch.data.skips import Skip
from megatron_patch.evaluation.comparison import Evaluated, Line
from megatron_patch.evaluation.page import write_page
from megatron_patch.inference.questions import Selection


def write_illustrated_page(path: Path, evaluated: Sequence[Evaluated], metrics: Sequence[str], rows: Selection) -> None:
    """The rows can only be read in order, so a draft without pictures tells which of them are wanted."""
    numbers = {id(line): number for each in evaluated for number, line in enumerate(each.lines)}
    wanted: set[int] = set()

    def note(line: Line) -> list[Image.Image]:
        wanted.add(numbers[id(line)])
        return []

    with TemporaryDirectory(prefix="megatron-patch-") as scratch:
        write_page(Path(scratch, "draft.html"), evaluated, metrics, note)
    samples, handles = rows.open()
    kept = {number: handle for number, handle in enumerate(handles) if number in wanted}
    write_page(path, evaluated, metrics, lambda line: _pictures(samples.load(kept[numbers[id(line)]])[0]))


def _pictures(sample: Sample) -> Iterator[Image.Image]:
    """Its images, and the middle frame of each video."""
    if isinstance(record := sample.record, Skip):
        raise record
    members = sample.members()
    yield from (decode_image(members[image.member], True, image.bit_depth) for image in record.images)
    for video in record.videos:
        middle = video.shown[len(video.shown) // 2]
        if video.container:
            yield from map(Image.fromarray, decode_frames(members[video.members[0]], [middle], video.frames))
        else:
            yield decode_image(members[video.members[middle]], True, video.bit_depth)
