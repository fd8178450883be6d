"""Decodes chosen frames of a video, and of the others only those that they may depend on."""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import av
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream

#: Each packet of these is one frame, and decoding can start afresh at a key frame.
_CODECS = {"h264", "hevc", "mpeg4", "vp9"}
#: These record when a frame is shown. AVI only records the order in which frames are decoded.
_CONTAINERS = {"mov", "matroska"}


def can_seek(container: InputContainer, stream: VideoStream) -> bool:
    return stream.codec_context.name in _CODECS and container.format.name.split(",")[0] in _CONTAINERS


def seek_frames(
    container: InputContainer, stream: VideoStream, indices: Sequence[int], total: int
) -> Iterator[av.VideoFrame]:
    """The frames at the strictly rising indices, of the `total` that a full decoding gives.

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
