"""`inspect`, from the data's path to the summary and the page."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.data.browsing import AnnotationSamples, DatasetSamples, Samples
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.shards.write import is_annotation_file
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.data.workers import available_cores
from megatron_patch.errors import UserError
from megatron_patch.files import write_text, writing
from megatron_patch.inspection.page import render_page
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.inspection.views import Viewer
from megatron_patch.models.describing import locate_start
from megatron_patch.registry import resolved
from megatron_patch.runtime.process import select_device


def run_inspection(
    config: Config, page: Path, *, split: str, limit: int | None, cards: int, media_roots: Sequence[Path]
) -> Summary:
    """Looks at `limit` samples, or at all, and writes a page that shows `cards` of them."""
    select_device("cpu")  # parts, adapters and new tokens import Megatron
    location = locate_start(config)
    viewer_class: type[Viewer] | None = resolved(location.choose_task(config).viewer)
    if viewer_class is None:
        raise UserError(f"The task {config.train.task or location.task} has no viewer. Give register_task one.")
    viewer = viewer_class.open(location, config, training=split == "train")
    survey = Survey(open_samples(config.data, split, media_roots), viewer)
    survey.run(limit, cards, min(config.data.workers, 2 * available_cores()))

    summary = summarise(survey, config.data)
    model = config.lora.path or config.model.path or f"{config.model.vision} with {config.model.language}"
    html = render_page(survey, summary, data=str(config.data.path), model=model, cards=cards)
    with writing(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, html)
    return summary


def open_samples(config: DataConfig, split: str, media_roots: Sequence[Path]) -> Samples:
    data = str(config.path)
    if not is_annotation_file(data):
        if media_roots:
            raise UserError(f"--media-root is for an annotation file, and {data} is none. Leave it out.")
        dataset = require_dataset(data, split, config.swap_red_blue, resampling=config.resampling, to_inspect=True)
        return DatasetSamples(dataset)
    if split != "train":
        raise UserError(f"{data} is an annotation file, which is inspected whole. Leave out --split.")
    return AnnotationSamples(
        Path(data).name, open_sources([Path(data)], media_roots), media_roots, resampling=config.resampling
    )
