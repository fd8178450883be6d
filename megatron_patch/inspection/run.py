"""`inspect`, from the data's path to the summary and the page."""

import itertools
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.annotations import is_annotation_file
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.errors import UserError
from megatron_patch.files import write_text
from megatron_patch.inspection.page import render_page
from megatron_patch.inspection.samples import AnnotationSamples, DatasetSamples, Samples
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.inputs import ChatInputs


def page_path(out: Path | None, overwrite: bool) -> Path:
    """By default the first free one of inspect.html, inspect-2.html and so on."""
    if out is None:
        paths = (Path("inspect.html" if number == 1 else f"inspect-{number}.html") for number in itertools.count(1))
        return next(path for path in paths if overwrite or not path.exists())
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file, such as {out / 'inspect.html'}.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} already exists. Choose another name, or pass --overwrite.")
    return out


def run_inspection(
    inputs: ChatInputs, config: DataConfig, page: Path, *, model: str, split: str, limit: int | None, cards: int
) -> Summary:
    survey = Survey(_open_samples(config, split), ChatTaskEncoder(inputs, config.seq_length))
    survey.run(limit, cards, config.workers)
    summary = summarise(survey, config)
    html = render_page(survey, summary, inputs, data=str(config.path), model=model, cards=cards)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, html.encode(errors="backslashreplace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {page}: {error.strerror}. Choose another file with --out.") from None
    return summary


def _open_samples(config: DataConfig, split: str) -> Samples:
    data = str(config.path)
    if not is_annotation_file(data):
        return DatasetSamples(require_dataset(data, split, config.swap_red_blue))
    if split != "train":
        raise UserError(f"{data} is an annotation file, which is inspected whole. Leave out --split.")
    return AnnotationSamples(Path(data))
