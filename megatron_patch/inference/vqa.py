"""The accuracy of the VQA challenge."""

import re
from collections.abc import Sequence
from statistics import fmean

#: With fewer references, no answer could score 1.
LEAST_REFERENCES = 4
ARTICLES = ("a", "an", "the")

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_SPELT = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0"} | {word: str(number) for number, word in enumerate(_SPELT)}
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
#: Each contraction, from every spelling that lacks one of its apostrophes.
_RESTORED = {
    word[:place] + word[place + 1 :]: word
    for word in _CONTRACTIONS.split()
    for place, char in enumerate(word)
    if char == "'"
}


def normalise(answer: str) -> str:
    """Lower case, digits for small numbers, apostrophes restored, and no articles or punctuation."""
    given = text = answer.replace("\n", " ").replace("\t", " ").strip()
    has_thousands = re.search(r"\d,\d", given)
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if has_thousands or f"{mark} " in given or f" {mark}" in given else " ")
    words = re.sub(r"\.(?!\d)", "", text).lower().split()
    return " ".join(respelt(word) for word in words if word not in ARTICLES)


def respelt(word: str) -> str:
    return _NUMBERS.get(word) or _RESTORED.get(word, word)


def vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """Each reference is left out in turn, and three of the others must agree for full marks."""
    agreeing = [normalise(reference) == normalise(answer) for reference in references]
    return fmean(min((sum(agreeing) - left_out) / 3, 1) for left_out in agreeing)
