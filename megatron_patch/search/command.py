"""`megatron-patch search`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_patch.cli.options import Device, DeviceOption, DtypeOption
from megatron_patch.errors import UserError
from megatron_patch.search.searching.settings import Cues, Protocol, SearchSettings, stored_settings


def _setting(name: str, meaning: str, metavar: str | None = "X") -> Any:
    default = f"By default the model's, or {getattr(SearchSettings, name)}."
    return typer.Option(metavar=metavar, case_sensitive=False, help=f"{meaning} {default}")


def search(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A locator: an export, adapter or run folder.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or a folder in V*Bench's layout.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="How --answerer sees images, such as data.max_pixels=802816."),
    ] = None,
    names: Annotated[
        list[str] | None, typer.Option("--object", metavar="NAME", help="What to find; repeatable.")
    ] = None,
    question: Annotated[str | None, typer.Option(metavar="TEXT", help="A question about the image.")] = None,
    option: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="A possible answer; repeatable.")] = None,
    answerer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that answers. By default the locator's own.")
    ] = None,
    protocol: Annotated[
        Protocol, typer.Option(case_sensitive=False, help="How that model asks for a search.")
    ] = Protocol.told,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Its longest reply.")] = 200,
    given_objects: Annotated[
        bool, typer.Option("--given-objects", help="In a benchmark, search for each question's own targets.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="The first questions of each folder.")] = None,
    pictures: Annotated[int, typer.Option(min=0, metavar="N", help="The questions of a benchmark to draw.")] = 8,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new or empty folder. By default search, or the next free name."),
    ] = None,
    confidence_high: Annotated[float | None, _setting("confidence_high", "A box above it ends the search.")] = None,
    confidence_low: Annotated[float | None, _setting("confidence_low", "What the best box needs otherwise.")] = None,
    cues: Annotated[Cues | None, _setting("cues", "What guides the search.", None)] = None,
    cue_threshold: Annotated[float | None, _setting("cue_threshold", "The peak of a trusted heat map.")] = None,
    cue_decay: Annotated[float | None, _setting("cue_decay", "Multiplies that peak at each level.")] = None,
    cue_minimum: Annotated[float | None, _setting("cue_minimum", "The least that it falls to.")] = None,
    smallest_side: Annotated[int | None, _setting("smallest_side", "A patch this small is not split.", "N")] = None,
    max_zoom: Annotated[float | None, _setting("max_zoom", "Nor one this much smaller than the image.")] = None,
    max_patches: Annotated[int | None, _setting("max_patches", "The most that one search visits.", "N")] = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = None,
) -> None:
    """Find small things in a large image, answer a question with them, or score a benchmark."""
    chosen = {name: value for name, value in locals().items() if name in vars(SearchSettings()) and value is not None}
    SearchSettings(**chosen)
    names, options, benchmark = names or [], option or [], source.is_dir()
    for wrong, message in (
        (benchmark and (names or question or options), "A benchmark has its own objects, questions and options."),
        (not benchmark and (given_objects or limit), "--given-objects and --limit are for a benchmark's folder."),
        (not (benchmark or names or question), "Say what to find with --object, or ask with --question."),
        (not (benchmark or question) and (options or answerer), "--option and --answerer need a --question."),
        (not all(text.strip() for text in (*names, *options)), "An --object or --option is empty."),
        (question is not None and not question.strip(), "The --question is empty."),
        (settings and not answerer, f"Unexpected {settings and settings[0]}. Keys apply only to an --answerer."),
    ):
        if wrong:
            raise UserError(message)

    from megatron_patch.errors import printable
    from megatron_patch.inference.outputs import free_folder
    from megatron_patch.inference.placement import enough_memory, placement

    out, where = free_folder(out, "search"), placement(device, dtype)

    from megatron_patch.inference.chat_model import check_answer_length, open_chat_model
    from megatron_patch.inference.pictures import read_picture
    from megatron_patch.search.searching import run
    from megatron_patch.search.searching.answering import Answerer
    from megatron_patch.search.searching.benchmark import read_cases
    from megatron_patch.search.searching.locating import load_locator

    image = None if benchmark else read_picture(source, any_aspect=True)
    cases, faults = read_cases(source, limit) if benchmark else ([], [])
    chat = open_chat_model(answerer, *where, settings=settings or []) if answerer else None
    locator = load_locator(model, *where)
    thresholds = replace(stored_settings(locator.chat.source.location.files), **chosen)
    searcher = run.Searcher(locator.locate, locator.ask, thresholds)
    answering = Answerer(chat or locator.chat, protocol, max_new_tokens)
    check_answer_length(answering.model, max_new_tokens)
    with enough_memory("Use a smaller image, or give an --answerer a lower data.seq_length."):
        if image is None:
            lines = run.run_benchmark(
                searcher, answering, cases, faults, out, given_objects=given_objects, pictures=pictures
            )
        elif question:
            lines = run.answer_question(searcher, answering, image, question, options, names, out)
        else:
            lines = run.find_objects(searcher, image, names, out)
    typer.echo(printable("\n".join([*lines, "", f"Wrote {out}."])))
