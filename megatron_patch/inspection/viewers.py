"""Chooses the task's encoder from the model, as training does."""

from dataclasses import replace

from megatron_patch.config.schema import Config
from megatron_patch.inspection.chat import ChatViewer
from megatron_patch.inspection.views import Viewer
from megatron_patch.models.describing import locate_start
from megatron_patch.models.locate import Location
from megatron_patch.models.locator.shape import TOKEN, LocatorShape
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder


def open_viewer(config: Config, training: bool) -> Viewer:
    """Without `training`, samples are shown as validation sees them."""
    location = locate_start(config)
    task = "search" if config.train.task == "search" and location.task == "chat" else location.task
    config.train.check_task(task)
    if task == "regions":
        return _region_viewer(location, config, training)
    inputs = location.family.inputs(location.files, config.data)
    if task == "chat":
        return ChatViewer(inputs, ChatTaskEncoder(inputs, config.data.seq_length, augment=training))

    from megatron_patch.inspection.search import SearchViewer
    from megatron_patch.tasks.search.encoder import SearchTaskEncoder

    inputs.tokenizer.add_tokens([TOKEN])  # unless it is a locator already
    shape = LocatorShape(token_id=inputs.tokenizer.convert_tokens_to_ids(TOKEN), hidden=0)  # no head is built
    return SearchViewer(inputs, SearchTaskEncoder(inputs, config.data.seq_length, shape, config.locator, training))


def _region_viewer(location: Location, config: Config, training: bool) -> Viewer:
    from megatron_patch.inspection.regions import RegionViewer
    from megatron_patch.models.region_captioner.config import read_config, read_tokenizer
    from megatron_patch.tasks.regions.checks import caption_room
    from megatron_patch.tasks.regions.encoder import RegionEncoder

    model = read_config(location.files)
    tokenizer = read_tokenizer(location.files, model.text_config)
    regions = replace(config.regions, max_tokens=caption_room(model, config))
    return RegionViewer(RegionEncoder(tokenizer, model.image_size, regions, training=training))
