"""When the frames of a video are shown, if its rate is not steady."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

#: Pairs of a frame and its millisecond, between which the rate is steady. The last is the frame count and the end.
type Times = tuple[tuple[int, int], ...]

TICKS_PER_SECOND = 1000
_JITTER = 0.05  #: seconds by which a steady video's frames may be off; no model is told finer times than tenths
_RATE_ERROR = 0.002  #: of a header that rounds 29.97 to 30
_MOST_REORDERED = 16  #: frames, in any codec
_STORED_ERROR = 4  #: milliseconds


def uneven_times(seconds: Sequence[float], last_duration: float, fps: float, tick: float) -> Times:
    """Empty if `fps` tells when each frame is shown. `seconds` are the decoded frames' times, in steps of `tick`."""
    ordered = sorted(seconds)  # some containers give the times in the order of decoding
    if len(seconds) < 2 or ordered[0] == ordered[-1] or _clock_restarts(seconds, ordered):
        return ()
    starts = [each - ordered[0] for each in ordered]
    if _is_steady(starts, fps, max(_JITTER, tick / 2)):
        return ()
    ticks = [round(each * TICKS_PER_SECOND) for each in starts]
    return _corners([*ticks, ticks[-1] + max(round(last_duration * TICKS_PER_SECOND), 1)])


def _clock_restarts(seconds: Sequence[float], ordered: list[float]) -> bool:
    """As in streams that were joined end to end, whose times say nothing."""
    if list(seconds) == ordered:
        return False
    falls_back = any(early > late for early, late in zip(seconds, seconds[_MOST_REORDERED + 1 :], strict=False))
    return falls_back or len(set(seconds)) < len(seconds)


def _is_steady(starts: list[float], fps: float, jitter: float) -> bool:
    span, gaps = starts[-1], len(starts) - 1
    one_frame = min(1 / fps, 0.5)  # a header's average may count the last frame's duration or not
    if abs(span - gaps / fps) > jitter + one_frame + _RATE_ERROR * span:
        return False
    return all(abs(start - span * frame / gaps) <= jitter for frame, start in enumerate(starts))


def _corners(ticks: list[int]) -> Times:
    """Each stretch goes on for as long as a straight line to its end passes close to all of its frames."""
    corners, least, most = [(0, 0)], -math.inf, math.inf
    for frame in range(1, len(ticks)):
        first, start = corners[-1]
        is_end = frame == len(ticks) - 1  # the last frame may last a single tick, so its time must be exact
        if is_end or not least <= (ticks[frame] - start) / (frame - first) <= most:
            first, start, least, most = frame - 1, ticks[frame - 1], -math.inf, math.inf
            corners.append((first, start))
        least = max(least, (ticks[frame] - start - _STORED_ERROR) / (frame - first))
        most = min(most, (ticks[frame] - start + _STORED_ERROR) / (frame - first))
    return (*corners, (len(ticks) - 1, ticks[-1]))


def tick_of(times: Times, frame: int) -> int:
    place = bisect_right(times, frame, key=itemgetter(0))
    (first, start), (last, end) = times[place - 1 : place + 1]
    return start + (frame - first) * (end - start) // (last - first)


@dataclass(frozen=True)
class OnScreen(Sequence[int]):
    """The frame that a player shows at each of the ticks."""

    times: Times
    ticks: range

    def __len__(self) -> int:
        return len(self.ticks)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return OnScreen(self.times, self.ticks[index])
        tick = self.ticks[index]
        place = bisect_right(self.times, tick, key=itemgetter(1))
        (first, start), (last, end) = self.times[place - 1 : place + 1]
        return first + ((tick - start + 1) * (last - first) - 1) // (end - start)
