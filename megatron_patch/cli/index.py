"""`megatron-patch index`."""

from typing import Annotated

import typer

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
