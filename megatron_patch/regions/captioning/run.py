"""What the `caption` command does: check the input, load a captioner, and write its results."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms.v2.functional import to_pil_image

from megatron_patch.config.parse import parse_config
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.opening import held_out_split, require_dataset
from megatron_patch.data.finding.address import Address
from megatron_patch.data.listing import holds_annotations
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.skips import Skip, SkipLog, Skipped, as_skip, describe
from megatron_patch.data.temporary_shards import temporary_data
from megatron_patch.errors import UserError, printable
from megatron_patch.files import staged_folder, write_json
from megatron_patch.inference.metrics import score
from megatron_patch.inference.outputs import progress
from megatron_patch.inference.pictures import read_picture
from megatron_patch.region_data.records import regions_of
from megatron_patch.regions.captioning.baseline import Baseline, CropCaptioner, load_segmenter
from megatron_patch.regions.captioning.captioner import TrainedCaptioner, check_options, open_captioner
from megatron_patch.regions.captioning.options import Options
from megatron_patch.regions.captioning.regions import Captioner, checked_box, checked_point
from megatron_patch.regions.captioning.results import Output, open_results
from megatron_patch.regions.encoder import clip_box, read_image, require_regions

SUMMARY = "summary.json"
#: Called once the input has been checked, so that a mistake shows before any weights load.
type Load = Callable[[], Captioner]


def trained_loader(model: str, options: Options, points: bool, dtype: torch.dtype, device: torch.device) -> Load:
    source = open_captioner(model)
    check_options(source.config, options, points=points or options.prompt != "box")
    return lambda: TrainedCaptioner(source, device, dtype)


def baseline_loader(model: str, captioner: str, two_pass: bool, device: torch.device) -> Load:
    return lambda: CropCaptioner(load_segmenter(model, device), Baseline(captioner, device, two_pass))


def caption_image(
    load: Load,
    path: Path,
    boxes: Sequence[Sequence[float]],
    points: Sequence[Sequence[float]],
    options: Options,
    output: Output,
) -> list[str]:
    """Returns lines to print."""
    image = read_picture(path)
    clipped = sum(checked_box(box, *image.size) != tuple(box) for box in boxes)
    for point in points:
        checked_point(point, *image.size)
    labels = [(str(number), ()) for number in range(1, len(boxes) + len(points) + 1)]
    counts = {"images": 1, "regions": len(labels), "boxes_clipped": clipped}
    captioner = load()
    with staged_folder(output.folder) as folder:
        with open_results(replace(output, folder=folder), path.stem, None) as results:
            results.add_image(image, path.name, captioner.each(image, boxes, points, options), labels)
        write_json(folder / SUMMARY, {printable(path.stem): counts})
    lines = [f"{number}. {text}" for number, text in enumerate(results.texts, 1)]
    if clipped:
        lines.append(f"Boxes clipped to the image: {clipped}.")
    return lines


def caption_dataset(
    load: Load, data: str, split: str | None, limit: int | None, options: Options, output: Output
) -> list[str]:
    """Without a `split`: all rows of an annotation file, or else a dataset's val split, or else its test split."""
    whole_file = split is None and Address.of(data).is_file and holds_annotations(Address.of(data))
    with temporary_data(parse_config([f"data.path={data}{'#as=test' * whole_file}"]).data) as shards:
        split = split or held_out_split(shards)
        if split is None:
            raise UserError(f"{data} has no val or test split. To caption its training samples, add --split train.")
        parts = require_dataset(shards, split).parts()
        captioner = load()
        with staged_folder(output.folder) as folder:
            output = replace(output, folder=folder)
            summary = {
                name: _caption_part(captioner, part, name, "all" if whole_file else split, limit, options, output)
                for name, part in parts.items()
            }
            if not any(part["regions"] for part in summary.values()):
                raise UserError(f"No sample of {data} has regions to caption. The warnings above say why.")
            write_json(folder / SUMMARY, summary)
    return [_line(name, part) for name, part in summary.items()]


def _caption_part(
    captioner: Captioner, dataset: Dataset, name: str, split: str, limit: int | None, options: Options, output: Output
) -> dict[str, Any]:
    references: list[list[str]] = []
    skipped: Counter[str] = Counter()
    boxes = {"boxes_clipped": 0, "boxes_dropped": 0}  # `shard` leaves none of either, but other writers may
    log = SkipLog()
    indices = range(min(len(dataset), limit or len(dataset)))
    with open_results(output, name, split) as results:
        for index in progress(indices, name):
            sample = f"sample {index + 1} of {name}"
            try:
                record = dataset.record(index)[1]
                sample = describe(record)
                require_regions(record)
                entry = record.images[0]
                image = to_pil_image(
                    read_image(dataset.members(index), entry.member, (entry.height, entry.width), entry.bit_depth)
                )
            except (Skip, MediaError) as error:
                skip = as_skip(error)
                skipped += log.count([Skipped(skip.reason, "image", sample, skip.detail)])
                continue
            own = replace(options, task=options.task or regions_of(record).task, seed=hash((options.seed, index)))
            size = image.height, image.width
            inside = [region for region in regions_of(record).regions if clip_box(region.box, size)]
            boxes["boxes_dropped"] += len(regions_of(record).regions) - len(inside)
            boxes["boxes_clipped"] += sum(clip_box(region.box, size) != tuple(region.box) for region in inside)
            regions = captioner.each(image, [region.box for region in inside], (), own)
            results.add_image(image, record.id, regions, [(region.id, region.phrases) for region in inside])
            references += [list(region.phrases) for region in inside]
    scores = score(results.texts, references) if references else {}
    counts = {"images": results.images, "regions": len(references), **boxes, "skipped": skipped}
    return {"split": split, **counts, "scores": scores}


def _line(name: str, part: dict[str, Any]) -> str:
    skipped = f", {count} images skipped" if (count := part["skipped"].total()) else ""
    boxes = "".join(f", {part[key]} {key.replace('_', ' ')}" for key in ("boxes_clipped", "boxes_dropped") if part[key])
    scores = "".join(f"  {metric} {value:.1f}" for metric, value in part["scores"].items())
    return f"{name}: {part['regions']} regions of {part['images']} images{skipped}{boxes}.{scores}"
