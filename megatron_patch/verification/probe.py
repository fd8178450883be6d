"""Made-up rows that exercise every path: images of several sizes, video, several turns, and text alone."""

import random
from collections.abc import Mapping
from typing import NamedTuple

import torch

from megatron_patch.data.media.pixels import Member
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import EncodedSample

IMAGE, VIDEO = Slot("image"), Slot("video")
WORDS = "the a red small bird boat sits near over under two green stones and river quickly".split()  # noqa: SIM905
#: Taken in turn. The sides are no multiple of a released window, and an odd number of tokens defeats even splits.
MEDIA: list[tuple[Slot, ...]] = [(IMAGE,), (), (VIDEO, IMAGE), (IMAGE, IMAGE), (), (), (VIDEO,), (IMAGE,)]
SIDES = [(140, 196), (84, 84), (168, 56), (56, 140), (84, 140)]


class Row(NamedTuple):
    key: str
    record: Record
    members: Mapping[str, Member]


def probe_samples(encoder: ChatTaskEncoder, count: int, video: bool = True, seed: int = 0) -> list[EncodedSample]:
    samples = []
    for key, record, members in probe_rows(count, video, seed):
        try:
            (piece,) = encoder.tokenize(key, record, random.Random(0))
        except Skip as skip:
            raise UserError(f"A made-up sample cannot be used: {skip.detail}. Give your own, with data.path.") from None
        samples.append(encoder.add_pixels(piece, members))
    return samples


def probe_rows(count: int, video: bool = True, seed: int = 0) -> list[Row]:
    """Without `video`, images stand in."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows = []
    for number in range(count):
        slots = [slot if video else IMAGE for slot in MEDIA[number % len(MEDIA)]]
        members: dict[str, Member] = {}
        images, videos = [], []
        for index, slot in enumerate(slots):
            height, width = rng.choice(SIDES)
            names = tuple(f"{index}-{frame}" for frame in range(1 if slot == IMAGE else 5))
            for name in names:
                members[name] = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
            if slot == IMAGE:
                images.append(ImageEntry(names[0], width, height))
            else:
                videos.append(VideoEntry(names, False, width, height, len(names), fps=1.5))
        turns = [Turn("user", (*slots, _sentence(rng))), Turn("assistant", (_sentence(rng),))]
        if number % 3 == 1:
            turns += [Turn("user", (_sentence(rng),)), Turn("assistant", (_sentence(rng),))]
        record = Record(str(number), "made-up", number + 1, "chat", tuple(turns), tuple(images), tuple(videos))
        rows.append(Row(record.id, record, members))
    return rows


def _sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 8))) + "."
