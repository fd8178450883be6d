import io

import av
import numpy as np
import pytest
from PIL import Image

from megatron_patch.data.media import errors
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.video import VideoInfo, check_video, decode_frames
from tests.data.samples import encoded, picture, write_video

FRAMES = [picture(64, 48, seed) for seed in range(9)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_frames_are_counted_and_chosen_by_number(tmp_path, suffix):
    data = write_video(tmp_path / f"clip.{suffix}", FRAMES, fps=6).read_bytes()
    assert check_video(data) == VideoInfo(64, 48, 9, 6.0)
    for index, frame in zip([0, 4, 4, 8], decode_frames(data, [0, 4, 4, 8]), strict=True):
        assert np.abs(frame.astype(int) - np.array(FRAMES[index])).mean() < 8
    with pytest.raises(MediaError, match="fewer frames"):
        list(decode_frames(data, [0, 9]))


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_turns_pixels_and_size(tmp_path, degrees):
    data = write_video(tmp_path / "phone.mp4", FRAMES, rotation=degrees).read_bytes()
    upright = FRAMES[0].rotate(degrees, expand=True)  # anticlockwise, as FFmpeg defines the display matrix
    info = check_video(data)
    assert (info.width, info.height) == upright.size
    assert np.abs(next(decode_frames(data, [0])).astype(int) - np.array(upright)).mean() < 8


def with_display_matrix(degrees, hflip, vflip, form, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=form) as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48, options={"g": "3"})
        stream.codec_context.thread_count = 1
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)
        for frame in FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_image(frame).reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return file.getvalue()


def filtered(frame, filters):
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format="rgb24", time_base=frame.time_base)
    graph.link_nodes(source, *(graph.add(*each) for each in filters), graph.add("buffersink")).configure()
    graph.push(frame.reformat(format="rgb24", threads=1))
    return graph.pull().to_ndarray()


@pytest.mark.parametrize(("form", "codec"), [("mp4", "libx264"), ("matroska", "mpeg4")])
@pytest.mark.parametrize("flip", [None, "hflip", "vflip"])
@pytest.mark.parametrize("turns", range(4))
def test_every_orientation_is_that_of_ffmpegs_filters(turns, flip, form, codec):
    """FFmpeg defines a display matrix as an anticlockwise turn, and then the flips."""
    data = with_display_matrix(90 * turns, flip == "hflip", flip == "vflip", form, codec)
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        filters = [("transpose", "cclock")] * turns + [(flip or "null",)]
        shown = np.stack([filtered(frame, filters) for frame in container.decode(video=0)])
    info = check_video(data)
    assert (info.frames, info.height, info.width) == shown.shape[:3]
    for total in (None, info.frames):  # in order, and by seeking
        assert np.array_equal(list(decode_frames(data, [1, 7], total)), shown[[1, 7]])


def test_a_title_in_an_old_encoding_does_no_harm(tmp_path):
    data = write_video(tmp_path / "clip.avi", FRAMES).read_bytes()
    assert check_video(data.replace(b"Lavf", b"L\xe4vf")).frames == 9


def test_a_cut_off_file_is_refused(tmp_path):
    data = write_video(tmp_path / "clip.mp4", FRAMES, movflags="faststart").read_bytes()
    for length in range(0, len(data) - 100, len(data) // 20):
        with pytest.raises(MediaError):
            check_video(data[:length])


def test_other_files_are_refused(tmp_path, monkeypatch):
    write_video(tmp_path / "clip.mp4", FRAMES)
    monkeypatch.chdir(tmp_path)
    for data in (b"ffconcat version 1.0\nfile clip.mp4\n", encoded(FRAMES[0], "JPEG")):
        with pytest.raises(MediaError, match="not a video"):
            check_video(data)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(MediaError, match="aspect ratio"):
        check_video(write_video(tmp_path / "strip.mp4", [Image.new("RGB", (1000, 4))]).read_bytes())
    monkeypatch.setattr(errors, "MAX_FRAMES", 8)
    for name in ("counted.mp4", "uncounted.mkv"):
        with pytest.raises(MediaError, match="more than 8 frames"):
            check_video(write_video(tmp_path / name, FRAMES).read_bytes())
