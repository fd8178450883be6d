"""`inspect`, from the data's path to the summary and the page."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.workers import available_cores
from megatron_patch.files import write_text, writing
from megatron_patch.inference.guarding import Inputs
from megatron_patch.inference.outputs import free_file
from megatron_patch.inspection.chat import ChatViewer
from megatron_patch.inspection.page import render_page
from megatron_patch.inspection.samples import open_samples
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.inspection.views import Viewer
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.inputs import ChatInputs


def page_path(out: Path | None, overwrite: bool, inputs: Sequence[Path] = ()) -> Path:
    """By default the first free one of inspect.html, inspect-2.html and so on."""
    return free_file(out, overwrite, "inspect.html", Inputs(files=inputs))


def run_inspection(
    inputs: ChatInputs | Viewer,
    config: DataConfig,
    page: Path,
    *,
    model: str,
    split: str,
    limit: int | None,
    cards: int,
    media_roots: Sequence[Path] = (),
) -> Summary:
    viewer = inputs if isinstance(inputs, Viewer) else ChatViewer(inputs, ChatTaskEncoder(inputs, config.seq_length))
    survey = Survey(open_samples(config, split, media_roots), viewer.encoder, type(viewer))
    survey.run(limit, cards, min(config.workers, 2 * available_cores()))
    summary = summarise(survey, config)
    html = render_page(survey, summary, viewer, data=str(config.path), model=model, cards=cards)
    with writing(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, html)
    return summary
