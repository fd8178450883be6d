"""The longest answer that may be asked for."""

from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import ChatModel
from megatron_patch.inference.decoding import Decoding
from megatron_patch.models.locate import context_length


def check_answer_length(model: ChatModel, max_new_tokens: int) -> None:
    """A model that misses its end token would otherwise write until the memory is full."""
    most = max(context_length(model.source.location), model.data.seq_length, Decoding.max_new_tokens)
    if max_new_tokens > most:
        raise UserError(f"--max-new-tokens {max_new_tokens} exceeds the model's context. Ask for at most {most}.")
