import io
from contextlib import contextmanager
from functools import cache

import av
import numpy as np
import pytest

from megatron_patch.data.media import video
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.video import check_video, decode_frames
from tests.data.samples import picture

COUNT = 60
CLIPS = {
    "closed groups": ("mp4", "libx264", "keyint=12:bframes=3:b-adapt=0:scenecut=0"),
    "open groups": ("mp4", "libx264", "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"),
    "gradual refresh": ("mp4", "libx264", "keyint=12:bframes=0:scenecut=0:intra-refresh=1"),
    "interlaced": ("matroska", "libx264", "keyint=12:bframes=2:b-adapt=0:interlaced=1"),
    "avi": ("avi", "libx264", "keyint=12:bframes=3:b-adapt=0"),
    "hevc": ("mp4", "libx265", "keyint=12:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"),
    "vp9": ("webm", "libvpx-vp9", None),
    "mpeg4": ("mp4", "mpeg4", None),
}


@cache
def clip(name, first_time=0):
    """A pan over a picture, so that frames depend on each other and all differ."""
    form, codec, settings = CLIPS[name]
    scene, file = np.array(picture(96 + 2 * COUNT, 64)), io.BytesIO()
    options = {f"{codec[3:]}-params": settings} if settings else {"g": "12", "bf": "2"}
    with av.open(file, "w", format=form) as container:
        stream = container.add_stream(codec, rate=30, width=96, height=64, options=options)
        stream.codec_context.thread_count = 1
        for number in range(COUNT):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * number : 2 * number + 96].copy())
            frame = frame.reformat(format="yuv420p", threads=1)
            frame.pts = first_time + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def assert_equals_decoding_in_order(data):
    total = check_video(data).frames
    every = np.stack(list(decode_frames(data, range(total))))
    for indices in ([0, 11, 11, 12, 35, total - 1], *(range(first, total, 17) for first in range(13))):
        assert np.array_equal(np.stack(list(decode_frames(data, indices, total))), every[list(indices)])


@pytest.mark.parametrize("name", CLIPS)
def test_passing_over_frames_changes_no_pixel(name):
    assert_equals_decoding_in_order(clip(name))


def test_frames_that_an_edit_list_hides_are_not_counted():
    data = clip("closed groups", first_time=-5)
    assert check_video(data).frames == COUNT - 5
    assert_equals_decoding_in_order(data)


def test_a_wrong_total_does_no_harm():
    data = clip("closed groups")
    assert np.array_equal(list(decode_frames(data, [30], COUNT + 9)), list(decode_frames(data, [30])))
    with pytest.raises(MediaError, match="fewer frames"):
        list(decode_frames(data, [0, COUNT], COUNT + 9))


class Counting:
    """Stands in front of a container, stream or decoder, and notes each frame that is decoded."""

    def __init__(self, inner, decoded):
        vars(self).update(inner=inner, decoded=decoded)

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        return Counting(value, self.decoded) if name == "codec_context" else value

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def demux(self, stream):
        return self.inner.demux(stream.inner)

    def decode(self, source):
        for frame in self.inner.decode(getattr(source, "inner", source)):
            self.decoded.append(frame.pts)
            yield frame


def test_only_the_frames_that_are_needed_are_decoded(monkeypatch):
    decoded, open_video = [], video._open_video

    @contextmanager
    def counting(data):
        with open_video(data) as opened:
            yield [Counting(each, decoded) for each in opened]

    monkeypatch.setattr(video, "_open_video", counting)
    list(decode_frames(clip("closed groups"), [0, 56]))
    assert len(decoded) == 57
    decoded.clear()
    list(decode_frames(clip("closed groups"), [0, 56], COUNT))
    assert len(decoded) <= 6  # the first, and from the key frame at 48 every second one
