"""`megatron-patch caption`."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import Device, DeviceOption, DtypeOption
from megatron_patch.errors import UserError
from megatron_patch.regions.captioning.options import BoxPrompt, CaptionTask, Options


def caption(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A region captioner; with --baseline, also a SAM.")],
    source: Annotated[str, typer.Argument(metavar="INPUT", help="An image, or anything that data.path takes.")],
    box: Annotated[
        list[str] | None, typer.Option(metavar="X1,Y1,X2,Y2", help="In the upright image's pixels. Repeat it.")
    ] = None,
    point: Annotated[list[str] | None, typer.Option(metavar="X,Y", help="A point on an object. Repeat it.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder; by default captions, or the next free.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default a whole annotation file, or val, or else test.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only each dataset's first N images.")] = None,
    task: Annotated[
        CaptionTask | None, typer.Option(case_sensitive=False, help="By default caption, or each sample's own.")
    ] = None,
    prompt: Annotated[
        BoxPrompt, typer.Option(case_sensitive=False, help="What the model is given for a box.")
    ] = BoxPrompt.box,
    beams: Annotated[int, typer.Option(min=1, metavar="N", help="1 is greedy.")] = 1,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="By default the training's limit or 256, plus 1; the baseline's 20."),
    ] = None,
    chunk: Annotated[int, typer.Option(min=1, metavar="N", help="Regions at a time.")] = Options.chunk,
    seed: Annotated[int, typer.Option(metavar="N", help="For random points.")] = 0,
    baseline: Annotated[
        str | None, typer.Option(metavar="CAPTIONER", help="Give each mask's crop to this image captioner instead.")
    ] = None,
    two_pass: Annotated[bool, typer.Option("--two-pass", help="The baseline first asks what the object is.")] = False,
    masks: Annotated[bool, typer.Option(help="Whether the JSON holds the masks.")] = True,
    pictures: Annotated[int, typer.Option(min=0, metavar="N", help="Images of each dataset to draw.")] = 16,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = None,
) -> None:
    """Give SAM's masks and a text for each box or point of an image, or for the regions of a dataset."""
    from megatron_patch.data.sources.draft import IMAGE_SUFFIXES

    boxes, points = [_numbers(text, "--box") for text in box or ()], [_numbers(text, "--point") for text in point or ()]
    if not (boxes or points) and source.lower().endswith((*IMAGE_SUFFIXES, ".gif")):
        raise UserError(f"Say what to caption in {source}, with --box X1,Y1,X2,Y2 or --point X,Y.")
    if (boxes or points) and (split or limit):
        raise UserError("--split and --limit are for a dataset, and --box and --point for an image. Keep one kind.")
    if points and not boxes and prompt != BoxPrompt.box:
        raise UserError(f"--prompt {prompt} turns boxes into points, and there is no --box. Remove it.")
    if two_pass and not baseline:
        raise UserError("--two-pass is an option of the baseline. Add --baseline CAPTIONER, or remove it.")
    if baseline and (task or dtype):
        raise UserError(f"--{'task' if task else 'dtype'} does not apply to the baseline. Remove it.")
    from megatron_patch.errors import printable
    from megatron_patch.inference.outputs import free_folder
    from megatron_patch.inference.placement import enough_memory, placement

    folder, (kind, where) = free_folder(out, "captions"), placement(device, dtype)
    from megatron_patch.regions.captioning import run
    from megatron_patch.regions.captioning.results import Output

    options, output = Options(task, beams, chunk, max_new_tokens, prompt, seed), Output(folder, masks, pictures)
    if baseline:
        load = run.baseline_loader(model, baseline, two_pass, where)
    else:
        load = run.trained_loader(model, options, bool(points), kind, where)
    with enough_memory("Lower --chunk or --beams."):
        if boxes or points:
            lines = run.caption_image(load, Path(source), boxes, points, options, output)
        else:
            lines = run.caption_dataset(load, source, split, limit, options, output)
    typer.echo(printable("\n".join([*lines, f"Wrote {folder}."])))


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise UserError(f"{option} {text} is not a list of numbers. Give pixels, with commas between them.") from None
