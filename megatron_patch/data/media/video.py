"""Video files to upright 8-bit RGB frames. Frames are numbered in the order that the decoder gives them."""

import io
import itertools
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from megatron_patch.data.media.errors import MAX_FRAME_PIXELS, MediaError, check_frame_count, check_size
from megatron_patch.data.media.timing import TICKS_PER_SECOND, Times, uneven_times
from megatron_patch.data.record import VideoEntry

# Playlist formats are left out, because they make FFmpeg open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng"
#: Each packet of these is one frame, and decoding can start afresh at a key frame.
_SEEKABLE_CODECS = {"h264", "hevc", "mpeg4", "vp9"}
#: These record when a frame is shown. AVI only records the order in which frames are decoded.
_SEEKABLE_CONTAINERS = {"mov", "matroska"}


@dataclass(frozen=True)
class VideoInfo:
    width: int  #: upright
    height: int
    frames: int  #: as decoded, whatever the header says
    fps: float
    times: Times = ()  #: if `fps` does not tell when each frame is shown

    def entry(self, member: str) -> VideoEntry:
        fps = float(TICKS_PER_SECOND) if self.times else self.fps
        return VideoEntry((member,), True, self.width, self.height, self.frames, fps, times=self.times)


def is_video(path: Path) -> bool:
    """By its header alone."""
    try:
        with path.open("rb") as file, av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as opened:
            return bool(opened.streams.video)
    except (av.FFmpegError, OSError, ValueError):
        return False


def check_video(data: bytes) -> VideoInfo:
    """Decodes every frame."""
    with _open_video(data) as (container, stream):
        rate = stream.average_rate or stream.guessed_rate
        if not rate:
            raise MediaError("is a video without a frame rate")
        frames = packets = duration = 0
        stamps = []
        for packet in container.demux(stream):
            packets += packet.size > 0 and not packet.is_corrupt
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise MediaError("is a damaged video", f"frame {frames}")
                if frames == 0:
                    height, width, _ = _upright_rgb(frame, VideoReformatter()).shape
                stamps.append(frame.pts)
                frames, duration = frames + 1, frame.duration
                check_frame_count(frames)
        if frames == 0:
            raise MediaError("is a video without frames")
        # Other headers only estimate the count, but an MP4's index lists every packet.
        if "mp4" in container.format.name and packets < len(stream.index_entries):
            raise MediaError("is a damaged video", f"it ends after {packets} of {len(stream.index_entries)} frames")
        tick = float(stream.time_base or 0)
        seconds = [stamp * tick for stamp in stamps if stamp is not None]
        times = uneven_times(seconds, duration * tick, float(rate), tick) if len(seconds) == frames else ()
        return VideoInfo(width, height, frames, float(rate), times)


def decode_frames(data: bytes, indices: Sequence[int], total: int | None = None) -> Iterator[np.ndarray]:
    """Yields uint8 [height, width, 3] for each of the rising indices.

    `total`, the number of frames in the file, lets it pass over frames that it does not need.
    """
    wanted = Counter(indices)
    converter = VideoReformatter()
    if total is not None:
        with _open_video(data) as (container, stream):
            distinct = list(wanted)
            found = seek_frames(container, stream, distinct, total) if can_seek(container, stream) else ()
            for index, frame in zip(distinct, found, strict=False):
                yield from [_upright_rgb(frame, converter)] * wanted.pop(index)
    if not wanted:
        return
    with _open_video(data) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in wanted:
                yield from [_upright_rgb(frame, converter)] * wanted.pop(index)
            if not wanted:
                return
    raise MediaError("is a video with fewer frames than its record says")


@contextmanager
def _open_video(data: bytes) -> Iterator[tuple[InputContainer, VideoStream]]:
    # For frames that outgrow their header, with room for padding.
    limit: dict[str, Any] = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
    try:
        container = av.open(io.BytesIO(data), "r", options=limit, container_options={"format_whitelist": _CONTAINERS})
    except (av.FFmpegError, OSError, ValueError):
        raise MediaError("is not a video in a supported format") from None
    with container:
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise MediaError("has no video stream that can be decoded")
        stream, codec = streams[0], streams[0].codec_context
        check_size(codec.width, codec.height, MAX_FRAME_PIXELS)
        check_frame_count(stream.frames)
        codec.options = limit
        codec.thread_count = 1  # callers work in parallel themselves
        try:
            yield container, stream
        except (av.FFmpegError, OSError, ValueError) as error:
            raise MediaError("is a damaged video", str(error)) from None


def _upright_rgb(frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
    # Not PyAV's shared converter: its threads do not survive a fork, and a worker would wait for them for ever.
    pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    # Not `frame.side_data`, a cycle that would keep the frame's pixels until the next garbage collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return pixels
    # The stored pixel (x, y) is shown at (a x + c y, b x + d y). Other angles go to the nearest quarter turn.
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def can_seek(container: InputContainer, stream: VideoStream) -> bool:
    return stream.codec_context.name in _SEEKABLE_CODECS and container.format.name.split(",")[0] in _SEEKABLE_CONTAINERS


def seek_frames(
    container: InputContainer, stream: VideoStream, indices: Sequence[int], total: int
) -> Iterator[av.VideoFrame]:
    """The frames at the strictly rising indices, of the `total` that a full decoding gives.

    Of the other frames it decodes only those that they may depend on.
    It ends early as soon as the file does anything unforeseen. The caller then has to decode the rest in order.
    """
    codec = stream.codec_context
    packets = [packet for packet in container.demux(stream) if packet.size]
    times = [packet.pts for packet in packets if packet.pts is not None]
    shown = sorted({packet.pts for packet in packets if packet.pts is not None and not packet.is_discard})
    if len(set(times)) != len(packets) or len(shown) != total or indices[-1] >= total:
        return
    if codec.has_b_frames and times == sorted(times):  # perhaps copied from a container that lacks the true times
        return
    wanted = [shown[index] for index in indices]
    missing, needed = iter(wanted), set(wanted)
    awaited = next(missing)
    for run in _runs(packets, times, wanted):
        started = run.start == 0
        for packet in (*packets[run.start : run.stop], None):  # None drains the decoder
            # In HEVC, a higher temporal layer may depend on a frame that is marked as no reference.
            if packet is not None and codec.name == "h264":
                codec.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            for frame in codec.decode(packet):
                # Some files mark the start of a gradual refresh as a key frame.
                started = started or (frame.pts == times[run.start] and frame.pict_type == PictureType.I)
                if frame.pts is None or frame.pts > awaited or frame.is_corrupt:
                    return
                if frame.pts == awaited:
                    if not started:
                        return
                    yield frame
                    if awaited == wanted[-1]:
                        return
                    awaited = next(missing)
        codec.flush_buffers()


def _runs(packets: list[av.Packet], times: list[int], wanted: list[int]) -> list[range]:
    """The stretches of packets to decode, each from a key frame to a wanted one."""
    keys = [0, *itertools.compress(range(1, len(packets)), (packet.is_keyframe for packet in packets[1:]))]
    places = {time: place for place, time in enumerate(times)}
    runs: list[range] = []
    for place in sorted(places[time] for time in wanted):
        key = bisect_right(keys, place) - 1
        while key and times[keys[key]] > times[place]:  # shown before its key frame, so it needs the earlier group too
            key -= 1
        start = keys[key]
        while runs and start <= runs[-1].stop:
            start = min(start, runs.pop().start)
        runs.append(range(start, place + 1))
    return runs
