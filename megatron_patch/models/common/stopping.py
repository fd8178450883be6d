"""An export stops at the tokens with which training ends an answer and a document."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from megatron_patch.checkpoint.descriptions import GENERATION_FILE, Patches
from megatron_patch.files import read_json

_ANSWER = "[[answer]]"
_EXCHANGE = [
    {"role": role, "content": [{"type": "text", "text": text}]}
    for role, text in (("user", "?"), ("assistant", _ANSWER))
]


class StopTokens:
    def __init__(self, folder: Path) -> None:
        if (folder / GENERATION_FILE).exists():
            self._stored, self._from_config = read_json(folder / GENERATION_FILE), {}
        else:  # transformers then takes these from config.json, which a new file would outrank
            config = read_json(folder / "config.json")
            sections = (config.get("text_config") or config.get("llm_config") or {}, config)
            names = ("bos_token_id", "eos_token_id", "pad_token_id")
            found = {name: each[name] for each in sections for name in names if each.get(name) is not None}
            self._stored = self._from_config = found

    def patches(self, tokenizer: Any, template: str | None, end_of_document_id: int | None) -> Patches:
        own = self._stored.get("eos_token_id")
        stops = [own] if isinstance(own, int) else own or []
        trained = dict.fromkeys([_end_of_turn(tokenizer, template) if template else None, end_of_document_id])
        missing = [token for token in trained if token is not None and token not in stops]
        if not (missing or self._from_config):
            return {}
        return {GENERATION_FILE: self._from_config | {"eos_token_id": [*stops, *missing]}}


def _end_of_turn(tokenizer: Any, template: str) -> int | None:
    """None for a template that cannot hold a chat, with which only documents train."""
    try:
        rendered = tokenizer.apply_chat_template(_EXCHANGE, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):
        return None
    added = {token_id for token, token_id in tokenizer.get_added_vocab().items() if token.strip()}
    after = tokenizer.encode(rendered.partition(_ANSWER)[2], add_special_tokens=False)
    return next((token for token in after if token in added), None)
