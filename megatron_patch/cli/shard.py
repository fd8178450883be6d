"""`megatron-patch shard`."""

from pathlib import Path
from typing import Annotated

import typer


def shard(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Annotation files, such as JSON Lines or Parquet.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the dataset.")],
    val_fraction: Annotated[float, typer.Option(metavar="F", help="The share of rows held out for validation.")] = 0.0,
    media_root: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A folder that media paths start from, besides the input's. Repeatable."),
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
    from megatron_patch.data.shards.report import REJECTED_NAME
    from megatron_patch.data.shards.write import write_dataset

    report = write_dataset(
        inputs,
        out,
        val_fraction=val_fraction,
        media_roots=media_root or (),
        max_rejected=max_rejected,
        workers=workers,
        split=split,
        as_kind=kind,
        payload_task=task,
    )
    typer.echo(report.summary())
    typer.echo(f"Wrote {out}." + (f" {out / REJECTED_NAME} lists the rejected rows." if report.rejected else ""))
