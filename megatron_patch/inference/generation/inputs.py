"""The rows that `generate` answers."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.browsing import AnnotationSamples, DatasetSamples, Sample, Samples
from megatron_patch.data.datasets.opening import held_out_split, require_dataset
from megatron_patch.data.shards.write import is_annotation_file
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.data.sources.row import Row, Source
from megatron_patch.errors import UserError


def rows_of(data: str, split: str | None, media_roots: Sequence[Path], config: DataConfig) -> Samples:
    """Without a `split`: all rows of an annotation file, or a dataset's val split, or else its test split."""
    if is_annotation_file(data):
        if split:
            raise UserError(f"{data} is an annotation file, which is answered whole. Leave out --split.")
        sources = open_sources([Path(data)], media_roots)
        return AnnotationSamples(Path(data).name, sources, media_roots, needs_answers=False)
    if media_roots:
        raise UserError(f"--media-root is for an annotation file, and {data} is none. Leave it out.")
    split = split or held_out_split(data, config.swap_red_blue)
    if split is None:
        raise UserError(f"{data} has no val or test split. To answer its training samples, add --split train.")
    return DatasetSamples(require_dataset(data, split, config.swap_red_blue))


def one_row(prompt: str, images: Sequence[Path], videos: Sequence[Path], media_roots: Sequence[Path]) -> list[Sample]:
    """Read like a row of a file, so that its markers and media mean the same."""
    media = {"images": list(map(str, images)), "videos": list(map(str, videos))}
    content = {"messages": [{"role": "user", "content": prompt}], **media}
    source = Source(Path("prompt"), iter([Row(content, 0, 1.0)]))
    samples = AnnotationSamples("prompt", [source], media_roots, needs_answers=False)
    (handle,) = samples.choose(None)
    row = samples.load(handle)
    if isinstance(fault := row[0].record, Skip):
        raise UserError(f"Cannot ask this: {fault}")
    return row
