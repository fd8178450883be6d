"""The commands that prepare data: `shard`, `index` and `inspect`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import Answer, ImageColumns, MediaRoots, Question, System, warn_of_repeats, with_options


def shard(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Annotation files, folders, quoted patterns or hf://datasets/OWNER/NAME."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the dataset.")],
    val_fraction: Annotated[float, typer.Option(metavar="F", help="The share of rows held out for validation.")] = 0.0,
    media_root: MediaRoots = None,
    question: Question = None,
    answer: Answer = None,
    image: ImageColumns = None,
    system: System = None,
    bit_depth: Annotated[
        int | None, typer.Option(min=8, max=16, metavar="N", help="Of 16-bit images that do not state theirs.")
    ] = None,
    max_rejected: Annotated[float, typer.Option(metavar="F", help="Fail if a larger share is rejected.")] = 0.05,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Processes that decode media; by default one for each core.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Put every row in train, val or test, whatever its file says.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option("--as", metavar="KIND", help="With `regions`, captions become regions of their whole image."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="For regions, caption or recognition, whatever their source.")
    ] = None,
) -> None:
    """Turn annotation files and their media into an Energon dataset."""
    from megatron_patch.data.shards.format import REJECTED_NAME
    from megatron_patch.data.shards.write import write_dataset
    from megatron_patch.data.sources.reading import Columns, Reading

    report = write_dataset(
        inputs,
        out,
        val_fraction=val_fraction,
        reading=Reading(media_root or (), Columns(question, answer, tuple(image or ()), system), bit_depth),
        max_rejected=max_rejected,
        workers=workers,
        split=split,
        as_kind=kind,
        payload_task=task,
    )
    typer.echo(report.summary())
    typer.echo(f"Wrote {out}." + (f" {out / REJECTED_NAME} lists the rejected rows." if report.rejected else ""))


MOST_WORKERS = 256


def index(
    tars: Annotated[
        str, typer.Argument(metavar="TARS", help="A folder of WebDataset tars, one tar, or a quoted pattern.")
    ],
    workers: Annotated[
        int | None,
        typer.Option(min=0, max=MOST_WORKERS, metavar="N", help="Processes that read tars; by default one per core."),
    ] = None,
) -> None:
    """Index raw WebDataset tars where they lie, so that training need not. The same command again continues."""
    from megatron_patch.data.datasets.raw import index_ahead

    typer.echo(index_ahead(tars, workers))


def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Anything that data.path takes.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="As for train, such as data.seq_length=2048."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A hub id or a checkpoint. Its weights are not read.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="train, val or test. By default train, or all rows of a file.")
    ] = None,
    media_root: MediaRoots = None,
    question: Question = None,
    answer: Answer = None,
    image: ImageColumns = None,
    system: System = None,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="How many samples to look at.")] = 1000,
    every: Annotated[bool, typer.Option("--all", help="Look at every sample.")] = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many samples the page shows.")] = 24,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page; by default inspect.html, or the next free name.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the page if it exists.")] = False,
) -> None:
    """Show what a model will see of a dataset: a summary, and an HTML page of samples."""
    from megatron_patch.config.parse import parse_config
    from megatron_patch.config.schema import all_keys
    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file

    warn_of_repeats(settings := settings or [])
    config = parse_config([*settings, *([f"model.path={model}"] if model else []), f"data.path={data}"])
    options = {"question": question, "answer": answer, "image": image, "system": system, "media_root": media_root}
    config.data = with_options(config.data, **options)
    named = [name for name, key in all_keys().items() if "path" in key.traits and name in config.all_added]
    parts = (config.model.vision, config.model.language, *(config[name] for name in named))
    files = [Path(each) for each in (*settings[:1], *parts) if each]  # a recipe comes first, and a part may be a file
    models = [config.model.path, config.lora.path, *parts]
    inputs = Inputs(files=files, models=models, data=config.data)
    out = free_file(out, overwrite, "inspect.html", inputs)
    limit, show = None if every else min(samples, sys.maxsize), min(show, sys.maxsize)
    from megatron_patch.inspection.run import run_inspection

    summary = run_inspection(config, out, split=split, limit=limit, cards=show)
    typer.echo(f"{summary}\n\nWrote {out}.")
