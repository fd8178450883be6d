"""A checkpoint's tokenizer, without the code that OpenGVLab's checkpoints ship for theirs."""

from pathlib import Path
from typing import Any

import transformers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import SpmConverter

from megatron_patch.errors import UserError
from megatron_patch.files import read_json

_FLAGS = ("lstrip", "rstrip", "single_word", "special")
_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None}


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def load_tokenizer(folder: Path) -> Any:
    settings = read_json(folder / "tokenizer_config.json")
    if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
        return _from_sentencepiece(folder, settings)
    if not has_vocabulary(folder):
        raise UserError(f"{folder} has no tokenizer.json, vocab.json or tokenizer.model. Copy its tokenizer's files.")
    if (folder / "config.json").is_file() and read_json(folder / "config.json").get("model_type") in CONFIG_MAPPING:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # AutoTokenizer would read config.json, whose class is the checkpoint's own.
    known: Any = getattr(transformers, str(settings.get("tokenizer_class")).removesuffix("Fast"), None)
    is_fast = isinstance(known, type) and issubclass(known, PreTrainedTokenizerFast)
    return (known if is_fast else PreTrainedTokenizerFast).from_pretrained(folder, trust_remote_code=False)


def _from_sentencepiece(folder: Path, settings: dict[str, Any]) -> Any:
    """As InternLM2's and Llama's tokenizers: the text is cut at added tokens, and sentencepiece does the rest."""
    model: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString((folder / "tokenizer.model").read_bytes())
    except DecodeError:
        model.Clear()
    if not model.pieces:
        raise UserError(
            f"{folder / 'tokenizer.model'} is not a sentencepiece model. Copy it from the checkpoint again."
        )
    added = _added_tokens(folder, settings)
    for token_id, token in added.items():
        if token_id < len(model.pieces):  # InternLM2 renames unused pieces
            piece = model.pieces[token_id]
            piece.piece, piece.type = token.content, piece.UNKNOWN if piece.type == piece.UNKNOWN else piece.CONTROL
    if settings.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False
    vocabulary: Any = [(piece.piece, piece.score) for piece in model.pieces]
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    legacy = settings.get("legacy") is not False
    backend = SpmConverter.build_tokenizer_from_spm_proto(model, vocabulary, legacy=legacy)
    for token_id, token in sorted(added.items()):
        backend.add_tokens([token])
        if backend.token_to_id(token.content) != token_id:
            raise UserError(
                f"In {folder}, the added token {token.content} has the id {token_id}, which does not follow the "
                "pieces of tokenizer.model. Copy the tokenizer files that belong together."
            )
    named = {key: settings.get(key, usual) for key, usual in _NAMED.items()}
    named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        added_tokens_decoder=added,
        add_bos_token=settings.get("add_bos_token", True),
        chat_template=settings.get("chat_template"),
        **{key: token for key, token in named.items() if token and backend.token_to_id(token) is not None},
    )


def _added_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, AddedToken]:
    listed = read_json(folder / "added_tokens.json") if (folder / "added_tokens.json").is_file() else {}
    tokens: dict[int, Any] = {token_id: {"content": content, "special": True} for content, token_id in listed.items()}
    tokens |= {int(token_id): token for token_id, token in settings.get("added_tokens_decoder", {}).items()}
    return {
        token_id: AddedToken(token["content"], normalized=False, **{flag: token.get(flag, False) for flag in _FLAGS})
        for token_id, token in tokens.items()
    }
