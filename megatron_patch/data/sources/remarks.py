"""What a row holds that trains otherwise than its author may expect, though it is no reason to reject it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from megatron_patch.data.record import Record, Reference
from megatron_patch.data.sources.draft import Draft

_CONTROL_TOKEN = re.compile(r"<\|(?:im_start|im_end|endoftext|vision_start|vision_end|image_pad|video_pad)\|>")
_MAX_NAMES = 1000
_NAMES_SHOWN = 30


def typed_control_tokens(sample: Draft | Record) -> list[str]:
    parts = [part for turn in sample.turns for part in (*turn.parts, turn.reasoning)]
    texts = [part.text if isinstance(part, Reference) else part for part in parts if isinstance(part, str | Reference)]
    return sorted({token for text in (*texts, *sample.answers) for token in _CONTROL_TOKEN.findall(text)})


@dataclass
class Remarks:
    unused_fields: Counter[str] = field(default_factory=Counter)
    typed_tokens: Counter[str] = field(default_factory=Counter)

    def count(self, unused_fields: Iterable[str], typed_tokens: Iterable[str]) -> None:
        self.typed_tokens.update(typed_tokens)
        for name in unused_fields:
            if name in self.unused_fields or len(self.unused_fields) < _MAX_NAMES:
                self.unused_fields[name] += 1

    def lines(self, unit: str) -> list[str]:
        titles = {"Fields not used": self.unused_fields, "Control tokens that train as plain text": self.typed_tokens}
        lines = []
        for title, counts in titles.items():
            if names := [f"{name} ({count})" for name, count in counts.most_common(_NAMES_SHOWN)]:
                lines.append(f"{title} ({unit}): {', '.join(names)}{', ...' * (len(counts) > _NAMES_SHOWN)}")
        return lines
