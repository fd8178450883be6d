"""Text that is trained whole: plain text, captions, and text interleaved with images."""

from typing import Any

from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.draft import Draft, RowMedia, image_ref, take_media
from megatron_patch.data.sources.fields import PROMPTS, RESPONSES, Fields, as_list, as_text, is_empty, show
from megatron_patch.data.sources.placement import Piece, RawTurn, place_media
from megatron_patch.data.sources.row import RowError

CAPTIONS = ("caption", "captions")
TEXTS = ("text", "content", "txt")
_CHAT_FIELDS = (*PROMPTS, *RESPONSES, "answers", "question_id", "system", "system_prompt", "history", "role", "from")


def read_text(row: Fields, media: RowMedia) -> list[Draft]:
    text = row.take(*TEXTS) if row.names & set(TEXTS) else row.take("response")
    if isinstance(text, list) and not all(isinstance(part, dict) for part in text):
        raise RowError(
            "ambiguous row",
            "the text is a list of strings. Join them, or name the field `captions` if each stands alone.",
        )
    return [_document(row, ContentReader(row, media).read(text, "the text"), media)]


def read_captions(row: Fields, media: RowMedia) -> list[Draft]:
    """One document for each caption."""
    row.refuse(("bbox", "region"), "caption of a region", "List it under `regions`, or remove the field.")
    if not (media.images or media.videos):
        raise RowError("missing media", "the caption has no `image` or `video`. Add one, or name the field `text`.")
    captions = as_list(row.take(*CAPTIONS)) or [None]
    if len(captions) > 1 and len(media.images) + len(media.videos) > 1:
        raise RowError("ambiguous row", "there are several captions and several media. Give each a row of its own.")
    content = ContentReader(row, media)
    return [_document(row, content.read(as_text(caption, "the caption"), "the caption"), media) for caption in captions]


def read_parallel_lists(row: Fields, _: RowMedia) -> list[Draft]:
    """OBELICS: each position holds either a text or an image. `images` is still in the row, with its nulls."""
    texts, images = as_list(row.take("texts")), as_list(row.take("images"))
    if not any(images):
        images = [None] * len(texts)
    if len(texts) != len(images) or any(text and image for text, image in zip(texts, images, strict=True)):
        raise RowError(
            "ambiguous row",
            "`texts` and `images` do not give an order. Make them equally long, with one null at each position.",
        )
    pieces: list[Piece] = []
    for text, image in zip(texts, images, strict=True):
        if image:
            pieces.append(image_ref(image, row))
        elif not is_empty(text):
            if pieces and isinstance(pieces[-1], str):
                pieces.append("\n\n")
            pieces.append(as_text(text, "an entry of `texts`"))
    return [_document(row, pieces, take_media(row))]


def read_matched_sentences(row: Fields, media: RowMedia) -> list[Draft]:
    """MMC4: each image goes before the sentence that it is matched with."""
    sentences = [as_text(text, "an entry of `text_list`") for text in as_list(row.take("text_list"))]
    before: list[list[Piece]] = [[] for _ in sentences]
    for entry in as_list(row.take("image_info")):
        info = row.inner(entry, "an entry of `image_info`")
        index: Any = info.take("matched_text_index")
        if type(index) is not int or not 0 <= index < len(sentences):
            raise RowError("bad number", f"matched_text_index is {show(index)}. Give an index into `text_list`.")
        before[index].append(image_ref(info.take("image_base64") or info.take("image_name"), row))
        info.finish("image_info.")
    pieces: list[Piece] = []
    for index, sentence in enumerate(sentences):
        pieces += [" " if index else "", *before[index], sentence]
    return [_document(row, pieces, media)]


def _document(row: Fields, pieces: list[Piece], media: RowMedia) -> Draft:
    for name in _CHAT_FIELDS:
        if row.has(name):
            raise RowError(
                "ambiguous row",
                f"the row reads as a document, but `{name}` belongs to a conversation. "
                "Write it with `messages`, or remove the field.",
            )
    if not any(isinstance(piece, str) and piece.strip() for piece in pieces):
        raise RowError("missing text", "the document has no text to train on. Fill it in, or remove the row.")
    return place_media("document", [RawTurn("assistant", pieces)], media)
