"""The `megatron-patch` command: its plugins, its errors and its signals."""

import argparse
import atexit
import functools
import gc
import signal
import sys
import time
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Annotated, Any, NoReturn

import typer

import megatron_patch
from megatron_patch.cli.answers import evaluate, generate
from megatron_patch.cli.data import index, inspect, shard
from megatron_patch.cli.models import convert
from megatron_patch.cli.options import keys_and_defaults
from megatron_patch.cli.training import demo, export, plan, train, verify
from megatron_patch.errors import UserError, os_error_in, storage_error
from megatron_patch.registry import COMMANDS, load_plugins
from megatron_patch.runtime.gpus import order_kernel_launches
from megatron_patch.runtime.process import exit_on, launcher_ranks, local_rank, select_device, silence_expected_warnings

SECONDS_FOR_FIRST_RANK = 10

PLUGIN_OPTION = Parameter(
    "plugin",
    Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        list[str] | None,
        typer.Option(metavar="FILE_OR_MODULE", help="Python code that registers families, tasks or more. Repeatable."),
    ],
)


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_program)
    commands: list[Callable[..., None]] = [demo, shard, index, inspect, plan, train, export, convert, verify]
    commands += [generate, evaluate]
    own = {command.__name__: command for command in commands}
    if twice := own.keys() & set(COMMANDS):
        raise UserError(f"The command {min(twice)} is registered twice. Rename the plugin's.")
    for name, command in {**own, **COMMANDS}.items():
        app.command(name, epilog=keys_and_defaults() if command is train else None)(_taking_plugins(command))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    silence_expected_warnings()
    atexit.register(gc.freeze)  # or the exit spends seconds collecting what torch and transformers imported
    try:
        with exit_on(signal.SIGTERM):
            words = list(sys.argv[1:] if arguments is None else arguments)
            app = build_app()
            if words and words[0] not in (command.name for command in app.registered_commands):
                _load(_named_plugins(words[1:]))  # one of them may add that command
                app = build_app()
            app(words, prog_name="megatron-patch")
    except UserError as error:
        _fail(error)
    except Exception as error:
        if cause := os_error_in(error):
            _fail(storage_error(cause))
        raise


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"megatron-patch {megatron_patch.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train vision-language models on Megatron-Core."""


def _taking_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """The command with one more option, --plugin."""

    @functools.wraps(command)
    def run(plugin: list[str] | None, **arguments: Any) -> None:
        _load(plugin or [])
        command(**arguments)

    own = signature(command, eval_str=True)
    parameters = [*own.parameters.values(), PLUGIN_OPTION]
    run.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _named_plugins(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser("megatron-patch", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[])
    return parser.parse_known_args(words)[0].plugin


def _load(plugins: list[str]) -> None:
    # A plugin may import Megatron, which picks its kernels then, and may start CUDA before the layout is known.
    if plugins and select_device("auto") == "cuda" and launcher_ranks():
        order_kernel_launches(splits_layers=True)
    load_plugins(plugins)


def _fail(error: UserError) -> NoReturn:
    if local_rank() != 0:
        # Every rank of a launcher has the same complaint. It stops the others once the first has made it.
        time.sleep(SECONDS_FOR_FIRST_RANK)
    sys.exit(f"error: {error}")
