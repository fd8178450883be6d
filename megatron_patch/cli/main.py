"""The `megatron-patch` command."""

import sys

import typer

from megatron_patch.cli.shard import shard
from megatron_patch.errors import UserError

app = typer.Typer(
    help="Train vision-language models on Megatron-Core.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(shard)


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    try:
        app()
    except UserError as error:
        sys.exit(f"error: {error}")
