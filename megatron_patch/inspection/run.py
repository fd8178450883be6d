"""`inspect`, from the data's path to the summary and the page."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.data.annotations import is_annotation_file
from megatron_patch.data.browsing import AnnotationSamples, DatasetSamples, Samples
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.errors import UserError
from megatron_patch.files import write_text
from megatron_patch.inference.outputs import free_file
from megatron_patch.inspection.page import render_page
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.inspection.viewers import open_viewer


def run_inspection(
    config: Config,
    out: Path | None,
    overwrite: bool,
    *,
    split: str,
    limit: int | None,
    cards: int,
    media_roots: Sequence[Path],
) -> tuple[Summary, Path]:
    page, viewer = free_file(out, overwrite, "inspect.html"), open_viewer(config, training=split == "train")
    survey = Survey(_open_samples(config.data, split, media_roots), viewer)
    survey.run(limit, cards, config.data.workers)
    summary = summarise(survey, config.data)
    model = config.lora.path or config.model.path or f"{config.model.vision} with {config.model.language}"
    html = render_page(survey, summary, data=str(config.data.path), model=model, cards=cards)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, html.encode(errors="backslashreplace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {page}: {error.strerror}. Choose another file with --out.") from None
    return summary, page


def _open_samples(config: DataConfig, split: str, media_roots: Sequence[Path]) -> Samples:
    data = str(config.path)
    if not is_annotation_file(data):
        if media_roots:
            raise UserError(f"--media-root is for an annotation file, and {data} is none. Leave it out.")
        return DatasetSamples(require_dataset(data, split, config.swap_red_blue, resampling=config.resampling))
    if split != "train":
        raise UserError(f"{data} is an annotation file, which is inspected whole. Leave out --split.")
    sources = open_sources([Path(data)], media_roots)
    return AnnotationSamples(Path(data).name, sources, media_roots, resampling=config.resampling)
