"""The `megatron-patch` command."""

import atexit
import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import typer

from megatron_patch.cli.caption import caption
from megatron_patch.cli.convert import convert
from megatron_patch.cli.demo import demo
from megatron_patch.cli.generate import generate
from megatron_patch.cli.index import index
from megatron_patch.cli.inspect import inspect
from megatron_patch.cli.options import keys_and_defaults
from megatron_patch.cli.search import search
from megatron_patch.cli.shard import shard
from megatron_patch.cli.train import train
from megatron_patch.cli.verify import verify
from megatron_patch.errors import UserError, os_error_in, storage_error
from megatron_patch.runtime.quiet import silence_expected_warnings
from megatron_patch.runtime.stopping import exit_on

SECONDS_FOR_FIRST_RANK = 10

app = typer.Typer(
    help="Train vision-language models on Megatron-Core.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(shard)
app.command()(index)
app.command()(inspect)
app.command(epilog=keys_and_defaults())(train)
app.command()(convert)
app.command()(verify)
app.command()(generate)
app.command()(caption)
app.command()(search)


def main(arguments: Sequence[str] | None = None) -> None:
    silence_expected_warnings()
    atexit.register(gc.freeze)  # or the exit spends seconds collecting what torch and transformers imported
    try:
        with exit_on(signal.SIGTERM):
            app(arguments, prog_name="megatron-patch")
    except UserError as error:
        _fail(error)
    except Exception as error:
        if cause := os_error_in(error):
            _fail(storage_error(cause))
        raise


def _fail(error: UserError) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Every rank of a launcher has the same complaint. It stops the others once the first has made it.
        time.sleep(SECONDS_FOR_FIRST_RANK)
    sys.exit(f"error: {error}")
