"""The commands that take a trained model: `convert` and `generate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import (
    Answer,
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    MediaRoots,
    Question,
    warn_of_repeats,
    with_options,
)
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.inference.decoding import Decoding


class Format(StrEnum):
    transformers = "transformers"
    original = "original"


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="A hub id, Hugging Face folder, Megatron checkpoint, run folder or adapter."
        ),
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    dtype: Annotated[
        Dtype | None, typer.Option(case_sensitive=False, help="An export's type. By default each tensor's original.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA run's adapter, for PEFT, unmerged.")] = False,
    format: Annotated[
        Format | None, typer.Option(case_sensitive=False, help="For a family with two formats. By default its own.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it is not the one that it names.")
    ] = None,
) -> None:
    """Convert Hugging Face to Megatron or back. The direction is detected, and an adapter is merged."""
    from megatron_patch import api

    kind = api.convert(
        source, destination, dtype and dtype.value, adapter=adapter, format=format and format.value, base=base
    )
    typer.echo(f"Wrote a {kind} checkpoint to {destination}")


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An export, hub id, checkpoint, run folder or PEFT adapter.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="How media are shown, such as data.max_pixels=200704."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The question. With --data, it follows each row's own.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="With --data, a column. Repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Or a folder of frames.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Anything that data.path takes.")] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default val, else test, or all rows of a file.")
    ] = None,
    media_root: MediaRoots = None,
    question: Question = None,
    answer: Answer = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Answer only the first rows.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --data by default answers.jsonl, or the next free name.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Rows answered at a time.")] = 8,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="The longest answer.")] = Decoding.max_new_tokens,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 is greedy.")] = Decoding.temperature,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample from this much of the mass.")] = Decoding.top_p,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from this many tokens.")] = None,
    repetition_penalty: Annotated[  # further out, it would make logits infinite or all alike
        float, typer.Option(min=1e-3, max=1e3, metavar="R", help="1 is none.")
    ] = Decoding.repetition_penalty,
    seed: Annotated[int, typer.Option(metavar="N", help="For sampling.")] = Decoding.seed,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base of a PEFT adapter. By default the one it names.")
    ] = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = None,
) -> None:
    """Answer one prompt, or every row of a dataset and score the answers."""
    decoding = Decoding(max_new_tokens, temperature, top_p, top_k, repetition_penalty, seed)
    if data is None and prompt is None:
        raise UserError("Give a question with --prompt, or an annotation file with --data.")
    if data is None and (split or limit or question or answer):
        raise UserError("--split, --limit, --question and --answer are for --data. Give that too, or leave them out.")
    if data is not None and (video or any(path.is_file() for path in image or ())):
        raise UserError("The rows of --data name their own media. Leave out --image and --video, or name a column.")

    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file, json_lines, printable
    from megatron_patch.inference.placement import placement

    warn_of_repeats(settings := settings or [])
    of_data = [setting for setting in settings if "=" in setting]  # the model judges the others
    rows = parse_config([*of_data, f"data.path={data or ''}"]).data
    system, rows.system = rows.system if system is None else system, None
    rows = with_options(rows, question=question, answer=answer, image=data and image, media_root=media_root)
    inputs = Inputs(files=[] if data else [*(image or []), *(video or [])], models=[model, base], data=rows)
    out = free_file(out, overwrite, "answers.jsonl", inputs) if data is not None or out else None
    where = placement(device, dtype)

    from megatron_patch.inference.chat_model import open_chat_model
    from megatron_patch.inference.generation import Job, answer_dataset, answers
    from megatron_patch.inference.questions import Wording, one_row, rows_of

    if data is not None and out is not None:
        chat = open_chat_model(model, *where, base=base, settings=settings)
        job = Job(chat, decoding, Wording(prompt, system), batch_size)
        report = answer_dataset(job, rows_of(rows, split), out, limit, overwrite)
        typer.echo(printable(f"{report}\n\nWrote {out}."))
        return

    row = one_row(prompt or "", image or [], video or [], list(map(Path, rows.media_root)))
    chat = open_chat_model(model, *where, base=base, settings=settings)
    (line,) = (each.line for each in answers(Job(chat, decoding, Wording(system=system)), [row]))
    if "error" in line:
        raise UserError(f"Cannot ask this: {line['detail'].rstrip('.')}.")
    if "reasoning" in line:
        typer.echo(printable(f"<think>\n{line['reasoning']}\n</think>"), err=True)
    typer.echo(printable(line["answer"]))
    if not line["finished"]:
        typer.echo(f"The answer was cut at --max-new-tokens {max_new_tokens}.", err=True)
    if out:
        with json_lines(out, overwrite) as write:
            write(line)
