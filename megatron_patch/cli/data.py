"""The commands that prepare data: `shard`, `index` and `inspect`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import Answer, ImageColumns, MediaRoots, Question, System, warn_of_repeats, with_options
from megatron_patch.errors import UserError, printable
from megatron_patch.training.starts import latest_start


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
    data: Annotated[str, typer.Argument(metavar="DATA", help="Anything that data.path takes; with --step, a run.")],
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
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many to look at; by default 1000.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Look at every sample.")] = False,
    show: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How many samples the page shows: 24, or 256 of a step.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Show this step's samples, by the run's keys.")
    ] = None,
    listed: Annotated[bool, typer.Option("--list", help="With --step: a JSON line for each, and no page.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page; by default inspect.html, or the next free name.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the page if it exists.")] = False,
) -> None:
    """Show what a model will see of a dataset, or saw in a step of a run: a summary, and an HTML page of samples."""
    options = {"question": question, "answer": answer, "image": image, "system": system, "media_root": media_root}
    if step is not None:
        unused: dict[str, object] = {"model": model, "split": split, "all": every, "samples": samples, **options}
        unused |= {"out": out, "show": show is not None, "overwrite": overwrite} if listed else {}
        if name := next((name for name, value in unused.items() if value), None):
            raise UserError(f"--{name.replace('_', '-')} has no effect with --step{' --list' * listed}. Remove it.")
        _inspect_step(Path(data), step, settings or [], listed, out, overwrite, 256 if show is None else show)
        return
    if listed or (not (model or settings) and latest_start(Path(data))):
        raise UserError("To see the samples of a run, name one of its steps: inspect RUN --step N.")
    from megatron_patch.config.parse import parse_config
    from megatron_patch.config.schema import all_keys
    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file

    warn_of_repeats(settings := settings or [])
    config = parse_config([*settings, *([f"model.path={model}"] if model else []), f"data.path={data}"])
    config.data = with_options(config.data, **options)
    named = [name for name, key in all_keys().items() if "path" in key.traits and name in config.all_added]
    parts = (config.model.vision, config.model.language, *(config[name] for name in named))
    files = [Path(each) for each in (*settings[:1], *parts) if each]  # a recipe comes first, and a part may be a file
    models = [config.model.path, config.lora.path, *parts]
    inputs = Inputs(files=files, models=models, data=config.data)
    out = free_file(out, overwrite, "inspect.html", inputs)
    limit, show = None if every else min(samples or 1000, sys.maxsize), min(24 if show is None else show, sys.maxsize)
    from megatron_patch.inspection.run import run_inspection

    summary = run_inspection(config, out, split=split, limit=limit, cards=show)
    typer.echo(f"{summary}\n\nWrote {out}.")


def _inspect_step(
    run_dir: Path, step: int, settings: list[str], listed: bool, out: Path | None, overwrite: bool, show: int
) -> None:
    from megatron_patch.inspection.steps import find_step, listing

    if other := next((each for each in settings if not each.strip().lower().startswith("data.path=")), None):
        raise UserError(f"A step is shown by its run's own keys, so remove {other}. Only data.path may be given.")
    taken_by, found = find_step(run_dir, step, settings)
    if listed:
        for line in listing(found):
            typer.echo(line)
        return
    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file
    from megatron_patch.inspection.step_page import inspect_step
    from megatron_patch.inspection.stored_run import StoredRun
    from megatron_patch.training.rollback import rollback_advice

    run = StoredRun(taken_by, settings)
    out = free_file(out, overwrite, "inspect.html", Inputs(files=[run_dir, taken_by], data=run.config.data))
    summary = inspect_step(run, found, out, min(show, sys.maxsize))
    advice = "" if found.skipped else f"\n{rollback_advice(taken_by, step, run.config)}"
    typer.echo(printable(f"{summary}\n\nWrote {out}.{advice}"))
