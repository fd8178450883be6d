"""What the search task refuses before any weights load."""

from megatron_patch.config.schema import Config
from megatron_patch.data.record import ImageEntry, Settings
from megatron_patch.errors import UserError
from megatron_patch.models.locator.shape import FILE, SIZE_KEYS, TOKEN, LocatorShape
from megatron_patch.tasks.chat.inputs import ChatInputs


def check_fit(shape: LocatorShape, inputs: ChatInputs, config: Config) -> None:
    if config.parallel.context > 1:
        raise UserError(
            "The search task has no context parallelism, since its samples are short. Set parallel.context=1."
        )
    for key in SIZE_KEYS:
        if (value := getattr(config.locator, key)) not in (None, getattr(shape, key)):
            raise UserError(
                f"locator.{key}={value}, but this model's locator was built with {getattr(shape, key)}. "
                "Remove the key, or start from a model that has no locator."
            )
    check_inputs(shape, inputs)


def check_inputs(shape: LocatorShape, inputs: ChatInputs) -> None:
    if (token_id := inputs.tokenizer.get_added_vocab().get(TOKEN)) != shape.token_id:
        raise UserError(
            f"{FILE} gives {TOKEN} the id {shape.token_id}, but the tokenizer gives it {token_id}. "
            "Use the tokenizer files that were saved with this locator."
        )
    (wide,) = next(inputs.media_plans([ImageEntry("image", width=200, height=100)], Settings(augment=False)))
    if wide.padded and not shape.encoder_config:
        raise UserError("The locator's grid must cover just the image, without padding. Set data.pad_to_square=false.")
