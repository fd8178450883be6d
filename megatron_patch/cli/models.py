"""The commands that take a trained model: `convert` and `generate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import Device, DeviceOption, Dtype, DtypeOption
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
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="May be repeated.")] = None,
    video: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Or a folder of frames.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="An annotation file or a dataset.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Of a dataset. By default val, else test.")] = None,
    media_root: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Where the media are.")] = None,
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
    if data is None and (split or limit):
        raise UserError("--split and --limit choose rows of --data. Give that too, or leave them out.")
    if data is not None and (image or video):
        raise UserError("The rows of --data name their own media. Leave out --image and --video.")

    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file, json_lines, printable
    from megatron_patch.inference.placement import placement

    roots = media_root or []
    inputs = Inputs(files=[*(image or []), *(video or [])], models=[model, base], data=data, media_roots=roots)
    out = free_file(out, overwrite, "answers.jsonl", inputs) if data is not None or out else None
    where = placement(device, dtype)

    from megatron_patch.inference.chat_model import open_chat_model
    from megatron_patch.inference.generation import Job, answer_dataset, answers
    from megatron_patch.inference.questions import Wording, one_row, rows_of

    if data is not None and out is not None:
        chat = open_chat_model(model, *where, base=base, settings=settings or [])
        job = Job(chat, decoding, Wording(prompt, system), batch_size)
        report = answer_dataset(job, rows_of(data, split, roots, chat.data), out, limit, overwrite)
        typer.echo(printable(f"{report}\n\nWrote {out}."))
        return

    row = one_row(prompt or "", image or [], video or [], roots)
    chat = open_chat_model(model, *where, base=base, settings=settings or [])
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
