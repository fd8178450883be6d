"""What is said to an answering model, and how its request for help is read."""

import re
from enum import StrEnum

MOST_OBJECTS = 5
REFUSAL = (
    "Sorry, I can not answer the question. Some visual information about the following objects is missing or unclear:"
)
FOCUS = "Additional visual information to focus on: "


class Protocol(StrEnum):
    told = "told"  #: the model is told how to ask for a search
    tuned = "tuned"  #: it has been trained to
    always = "always"  #: it is asked which objects the question needs, and all are searched for


_OPENINGS = {
    Protocol.tuned: "{question}",
    Protocol.told: (
        "{question}\n\nAnswer only if you can clearly see every object that the question is about. "
        "If any is too small, unclear or not visible, do not guess. Reply with exactly these words instead:\n"
        f"{REFUSAL}\nThen give only the names of those objects, separated by commas."
    ),
    Protocol.always: (
        "Do not answer this question yet: {question}\n\nWhich objects must be found in the image to answer it? "
        "Reply with only their names, separated by commas."
    ),
}
_REQUEST = re.compile(r"objects?\s+(?:is|are)\s+missing\s+or\s+unclear\W*", re.IGNORECASE)
_LIST_MARK = re.compile(r"^\W*(?:\d+[.)]\s+|and\s+)?\W*|\W+$")


def opening(question: str, protocol: str) -> str:
    return _OPENINGS[Protocol(protocol)].format(question=question)


def wanted_objects(reply: str, protocol: str) -> list[str]:
    """The names that a reply to the opening asks to have found; none if it is an answer."""
    _, *listed = _REQUEST.split(reply, maxsplit=1)
    if not listed and protocol == Protocol.always:
        listed = [reply.rpartition(":")[2]]  # after any "The objects are:"
    paragraph = "".join(listed).strip().partition("\n\n")[0]
    names = (_LIST_MARK.sub("", name).lower() for name in re.split(r"[,;\n]", paragraph))
    return list(dict.fromkeys(filter(None, names)))[:MOST_OBJECTS]
