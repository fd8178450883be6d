"""The samples that `inspect` looks at."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data import browsing
from megatron_patch.data.annotations import is_annotation_file
from megatron_patch.data.browsing import DatasetSamples, Part, Sample, Samples, as_skip
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.errors import UserError

__all__ = ["AnnotationSamples", "DatasetSamples", "Part", "Sample", "Samples", "as_skip", "open_samples"]


class AnnotationSamples(browsing.AnnotationSamples):
    def __init__(self, path: Path, media_roots: Sequence[Path] = (), resampling: bool = False) -> None:
        super().__init__(path.name, open_sources([path], media_roots), media_roots, resampling=resampling)


def open_samples(config: DataConfig, split: str, media_roots: Sequence[Path]) -> Samples:
    data = str(config.path)
    if not is_annotation_file(data):
        if media_roots:
            raise UserError(f"--media-root is for an annotation file, and {data} is none. Leave it out.")
        dataset = require_dataset(data, split, config.swap_red_blue, resampling=config.resampling, to_inspect=True)
        return DatasetSamples(dataset)
    if split != "train":
        raise UserError(f"{data} is an annotation file, which is inspected whole. Leave out --split.")
    return AnnotationSamples(Path(data), media_roots, config.resampling)
