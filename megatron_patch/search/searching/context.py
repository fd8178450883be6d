"""The context cue: what to look for when the object itself leaves no trace."""

import re

QUESTION = (
    "According to the common sense knowledge and possible visual cues, "
    "what is the most likely location of the {name} in the image?"
)

# "of" is not among them, so that "the edge of the table" stays whole.
_LINKS = (
    "(?:in front|on top|to the left|to the right|out|inside|outside|ahead) of|(?:next|close|adjacent|attached) to|"
    "about|above|across|against|along|alongside|among|around|at|atop|behind|below|beneath|beside|between|beyond|by|"
    "from|in|inside|into|near|nearby|on|onto|outside|over|through|to|toward|towards|under|underneath|upon|with|within|"
    "and|or|but|as|because|since|that|where|which|while|who"
)
_FILLERS = "is|are|be|can|could|may|might|will|would|most|likely|probably|possibly|somewhere|located|found|placed"
_BOUNDARY = re.compile(rf"(?<![\w-])(?:{_LINKS}|{_FILLERS})(?![\w-])|[,;:.!?]", re.IGNORECASE)


def context_phrase(answer: str, name: str) -> str | None:
    """What to locate, given the answer to QUESTION. None if it names no place.

    A noun phrase is any run of words between prepositions, conjunctions, helping verbs and punctuation.
    """
    text = re.split("most likely to appear", answer, flags=re.IGNORECASE)[-1].strip().removesuffix(".")
    text = re.split(rf"(?<!\w){re.escape(name)}(?!\w)", text, flags=re.IGNORECASE)[-1]
    phrases = [" ".join(run.split()) for run in _BOUNDARY.split(text) if re.search(r"\w", run)]
    if len(phrases) > 1:
        return f"region {' '.join(text.split())}"
    return phrases[0] if phrases else None
