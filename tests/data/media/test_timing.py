"""Videos whose frames do not come at a steady rate."""

import io
import json
import random
import re
from bisect import bisect_right
from fractions import Fraction

import av
import numpy as np
import pytest

from megatron_patch.data.datasets.foreign import record_of_row
from megatron_patch.data.media.timing import uneven_times
from megatron_patch.data.media.video import VideoInfo, check_video, decode_frames
from megatron_patch.data.record import Record, VideoEntry
from tests.data.families import family
from tests.data.shards.sharding import GOOD_ROW, records_of

RECORDING = [round(frame * 1000 / 30) for frame in range(60)] + list(range(3000, 20_001, 1000))  # milliseconds


def film(stamps, form="mp4", codec="libx264", tick=Fraction(1, 1000), rate=30):
    """Frame n has the level 3 n."""
    file = io.BytesIO()
    with av.open(file, "w", format=form) as container:
        stream = container.add_stream(codec, rate=rate, width=32, height=32, time_base=tick, options={"bf": "2"})
        stream.codec_context.thread_count = 1
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 3 * number, np.uint8), format="rgb24")
            frame.pts, frame.time_base = stamp, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def record_of(data, **fields):
    return record_of_row({"video": data, **GOOD_ROW, **fields}, ("id", "rows", 1))[0]


@pytest.mark.parametrize("form", ["mp4", "matroska", "mpegts", "avi", "flv"])
@pytest.mark.parametrize(("rate", "start"), [(Fraction(30000, 1001), 0), (Fraction(3), 7)])
def test_a_steady_video_has_no_times(form, rate, start):
    data = film(range(start * (form != "avi"), 40), form, tick=1 / rate, rate=rate)
    info, record = check_video(data), record_of(data)
    assert info.times == () and record.format_version == 2
    assert list(record.to_json()["videos"][0]) == ["members", "container", "width", "height", "frames", "fps"]


def test_streams_joined_end_to_end_are_taken_as_steady():
    info = check_video(2 * film(range(30), "mpegts", tick=Fraction(1, 30)))
    assert (info.frames, info.times) == (60, ())


@pytest.mark.parametrize(("form", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("mpegts", "libx264")])
def test_shards_and_tars_keep_each_frames_time(tmp_path, form, codec):
    (tmp_path / "film").write_bytes(data := film([500 + stamp for stamp in RECORDING], form, codec))
    (record,) = records_of(tmp_path, {"video": "film", **GOOD_ROW})
    (video,) = record.videos
    assert [video.time_of(frame, video.fps) * 1000 for frame in range(78)] == pytest.approx(RECORDING, abs=4)
    assert record.format_version == 3 and len(video.times) <= 6
    assert record_of(data).videos[0].times == video.times
    assert Record.from_json(json.loads(json.dumps(record.to_json()))) == record


def test_any_times_are_kept_closely_and_each_frame_lasts_until_the_next():
    rng = random.Random(0)
    stamps = np.cumsum([0, *(rng.choice([0, 1, 30, 33, 33, 33, 34, 40, 700]) for _ in range(300))]).tolist()
    video = VideoInfo(8, 8, len(stamps), 30, uneven_times([each / 1000 for each in stamps], 0, 30, 0.001)).entry("v")
    kept = [round(video.time_of(frame, video.fps) * 1000) for frame in range(video.frames)]
    assert kept == pytest.approx(stamps, abs=4)
    assert list(video.shown) == [bisect_right(kept, tick) - 1 for tick in range(stamps[-1] + 1)]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "native", "original"])
@pytest.mark.parametrize(("start", "end"), [(0, 20), (10, 16)])
def test_frames_are_spread_over_time_and_labelled_with_their_own(name, start, end):
    data = film(RECORDING, "matroska")
    (video,) = record_of(data, **({"clip": [start, end]} if start else {})).videos
    inputs, _ = family(name)
    (visual,) = next(inputs.media_plans([video]))
    count = len(visual.timestamps)
    assert visual.timestamps == pytest.approx([RECORDING[index] / 1000 for index in visual.frame_indices], abs=0.005)
    assert visual.timestamps == pytest.approx(np.linspace(start, end, count), abs=2)
    assert visual.grid[0] * visual.seconds_per_grid == pytest.approx(end - start, abs=0.1)
    levels = [frame.mean() / 3 for frame in decode_frames(data, visual.frame_indices, video.frames)]
    assert levels == pytest.approx(visual.frame_indices, abs=1)
    if name == "qwen3_vl":
        assert count == 2 * (end - start)
        assert end - 1 <= float(re.findall(r"<([\d.]+) seconds>", inputs.lay_out(visual))[-1]) <= end
    if name == "smolvlm":
        assert "0:00:20" in inputs.lay_out(visual)


def test_a_record_without_times_is_sampled_by_frame_number():
    (visual,) = next(family("qwen3_vl")[0].media_plans([VideoEntry(("video",), True, 32, 32, 78, 30.0)]))
    assert visual.timestamps == tuple(index / 30 for index in (0, 19, 38, 58, 77))
