"""The one exchange that a locator learns, and is later given whole."""

from megatron_patch.data.record import ImageEntry, Record, Settings, Slot, Turn
from megatron_patch.models.locator.shape import TOKEN

QUESTION = "Please locate the {name} in this image."
ANSWER = f"Sure, {TOKEN}."


def locate_record(name: str, image: ImageEntry, settings: Settings, origin: tuple[str, str, int]) -> Record:
    """`origin` is the id, source and row that messages give."""
    question = Turn("user", (Slot("image"), QUESTION.format(name=name.lower())))
    return Record(*origin, "chat", (question, Turn("assistant", (ANSWER,))), (image,), settings=settings)
