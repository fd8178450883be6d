"""Files that hold several pictures, of which a model would only see the first."""

import io
from collections.abc import Iterator

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from megatron_patch.data.media.errors import MediaError

_Tag = ExifTags.Base
_THUMBNAIL_OR_MASK = 0b101  #: bits of NewSubfileType
_REDUCED = 2  #: a value of the older SubfileType
_MOST_DIRECTORIES = 256  #: far more than a pyramid has levels; a damaged file's may form a ring


def check_one_page(header: Image.Image, data: bytes) -> None:
    """The further pictures in a JPEG (MPO) are previews."""
    if isinstance(header, TiffImageFile):
        if any(_is_page(directory, header.tag_v2) for directory in _later_directories(header, data)):
            raise MediaError("has several pages", remedy="Save each page as an image of its own, and list them all")
    elif header.format != "MPO" and getattr(header, "is_animated", False):
        remedy = "Give it as a video, which may be a GIF, an APNG or a list of frames, or save the frame that is meant"
        raise MediaError("is an animation of several frames", remedy=remedy)


def _later_directories(header: TiffImageFile, data: bytes) -> Iterator[ImageFileDirectory_v2]:
    """Not by `seek`, which fails on a mask or a thumbnail in a format that Pillow cannot decode."""
    is_big = data[2] == 43
    directory, file = ImageFileDirectory_v2(data[: 16 if is_big else 8]), io.BytesIO(data)
    seen, place = {0, header.tag_v2.offset}, header.tag_v2.next
    while place not in seen and place < len(data) and len(seen) < _MOST_DIRECTORIES:
        seen.add(file.seek(place))
        directory.load(file)
        yield directory
        place = directory.next


def _is_page(directory: ImageFileDirectory_v2, first: ImageFileDirectory_v2) -> bool:
    if _Tag.ImageWidth not in directory:
        return False
    if directory.get(_Tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK or directory.get(_Tag.SubfileType) == _REDUCED:
        return False
    # Slide scanners do not mark the levels of a pyramid, but they tile them.
    return not (_Tag.TileWidth in directory and 2 * directory[_Tag.ImageWidth] <= first[_Tag.ImageWidth] + 1)
