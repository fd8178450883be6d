"""The variables that a chat template reads beside the conversation, such as `enable_thinking`."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_patch.config.keys import as_typed, checked
from megatron_patch.errors import UserError, did_you_mean

STORED_AS = "default_chat_template_kwargs"  #: an export's own, in generation_config.json
THINKING = "enable_thinking"

_SUPPLIED = {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # transformers' own

type Options = Mapping[str, Any]


def usable_options(template: str, stored: Options, given: Options) -> tuple[Options, Options]:
    """Those of the model's that the template reads, and the user's under the template's spelling. Refuses others."""
    if not (stored or given):
        return {}, {}
    names, chosen = _variables(template), {}
    for written, value in given.items():
        key = f"data.template_options.{written}"
        if (name := next((name for name in names if name.lower() == written.lower()), None)) is None:
            hint = did_you_mean(written, names) or (f" It reads {', '.join(names)}." if names else "")
            raise UserError(f"{key} has no effect, since the chat template never reads it. Remove the key.{hint}")
        is_switch = re.search(rf"\b{name} is (not )?(true|false)\b", template)  # to which 0 is not false
        chosen[name] = checked(bool, value, f"{key}={as_typed(value)}") if is_switch else value
    return {name: value for name, value in stored.items() if name in names}, chosen


def _variables(template: str) -> list[str]:
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    try:
        names = meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", template)))
    except TemplateError:
        return []
    return sorted(name for name in names - _SUPPLIED if not _is_local(name, template))


def _is_local(name: str, template: str) -> bool:
    """Jinja also lists what a template sets under a condition. An option is set only to give it a default."""
    is_defaulted = re.search(rf"\b{name}\s*(is (not )?defined|\|\s*default|or\b)", template)
    return bool(re.search(rf"\bset {name}\b", template)) and not is_defaulted
