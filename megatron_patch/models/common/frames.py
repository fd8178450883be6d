"""A tower's input, and how a frozen tower avoids encoding the same frame twice in a step."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape

HELD_BYTES = 1 << 28  #: the most features that wait for a later micro-batch


@dataclass(frozen=True)
class Frames:
    """Images, or the time steps of videos. No frame attends to another, so any subset can be encoded alone."""

    patches: Tensor  #: uint8 [patches, values]
    grids: list[tuple[int, int]]  #: each frame's height and width in patches
    digests: tuple[int, ...] = ()  #: each frame's, if nothing before the projector trains

    def pieces(self) -> tuple[Tensor, ...]:
        return self.patches.split([height * width for height, width in self.grids]) if self.grids else ()

    def select(self, wanted: list[bool]) -> "Frames":
        if all(wanted):
            return self
        pieces, chosen = self.pieces(), [index for index, keep in enumerate(wanted) if keep]
        patches = torch.cat([self.patches[:0], *(pieces[i] for i in chosen)])
        return Frames(patches, [self.grids[i] for i in chosen], tuple(self.digests[i] for i in chosen if self.digests))

    def compute_digests(self) -> tuple[int, ...]:
        """On the CPU. Frames with the same pixels but another width get another."""
        frames = zip(self.pieces(), self.grids, strict=True)
        return tuple(xxhash.xxh3_128_intdigest(piece.contiguous().numpy().data, width) for piece, (_, width) in frames)


class RepeatedFrames:
    """Holds a frame's features for as long as the step has further uses for them."""

    def __init__(self, shape: TowerShape) -> None:
        self._shape = shape
        self.expect(())

    def expect(self, digests: Iterable[int]) -> None:
        """Starts a step with these frames."""
        self._awaited = Counter(digests)
        self._held: dict[int, Tensor] = {}

    def features(self, media: list[Frames], compute: Callable[[list[Frames]], Tensor]) -> Tensor:
        seen, unseen = set(self._held), []
        for frames in media:
            wanted = []
            for digest in frames.digests:
                wanted.append(digest not in seen)
                seen.add(digest)
            if any(wanted):
                unseen.append(frames.select(wanted))
        known = dict(self._held)
        if unseen:
            tokens = [self._shape.frame_tokens(*grid) for frames in unseen for grid in frames.grids]
            digests = (digest for frames in unseen for digest in frames.digests)
            known.update(zip(digests, compute(unseen).split(tokens), strict=True))
        used = [digest for frames in media for digest in frames.digests]
        self._awaited.subtract(used)
        self._hold(known)
        return torch.cat([known[digest] for digest in used])

    def _hold(self, known: dict[int, Tensor]) -> None:
        room, earlier, self._held = HELD_BYTES, self._held, {}
        for digest, features in known.items():
            if self._awaited[digest] > 0 and (room := room - features.nbytes) >= 0:
                # A view would keep its whole micro-batch's features.
                self._held[digest] = features if digest in earlier else features.clone()
