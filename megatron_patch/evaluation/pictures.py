"""The pictures of the rows that a comparison's page shows."""

from collections.abc import Iterator

from PIL import Image

from megatron_patch.data.browsing import Sample
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.media.video import decode_frames
from megatron_patch.data.skips import Skip
from megatron_patch.evaluation.page import Pictures
from megatron_patch.inference.selection import Selection


def open_pictures(rows: Selection, wanted: set[int]) -> Pictures:
    """The rows can only be read in order, so the positions that are `wanted` must be known first."""
    samples, handles = rows.open()
    kept = {position: handle for position, handle in enumerate(handles) if position in wanted}
    return lambda position: _pictures(samples.load(kept[position])[0])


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
