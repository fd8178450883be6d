"""The commands that put a model to rows of data: `generate` and `evaluate`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import (
    Answer,
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    ImageColumns,
    MediaRoots,
    Nproc,
    Question,
    warn_of_repeats,
    with_options,
)
from megatron_patch.config.parse import parse_config, read_keys
from megatron_patch.errors import UserError
from megatron_patch.inference.decoding import Asking, Decoding, Wording

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="By default val, else test, or all rows of a file.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only each dataset's first rows.")]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="Rows that a rank answers at a time.")]
MaxNewTokens = Annotated[int, typer.Option(metavar="N", help="The longest answer.")]
Temperature = Annotated[float, typer.Option(metavar="T", help="0 is greedy.")]
TopP = Annotated[float, typer.Option(metavar="P", help="Sample from this much of the mass.")]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Sample from this many tokens.")]
RepetitionPenalty = Annotated[float, typer.Option(metavar="R", help="1 is none.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For sampling.")]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The base of a PEFT adapter. By default the one it names.")
]
_PRECISIONS = {Dtype.bfloat16: "bf16", Dtype.float32: "fp32"}


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An export, hub id, checkpoint, run folder or PEFT adapter.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Such as data.max_pixels=200704 or data.template_options.NAME=VALUE."
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The question. With --data, it follows each row's own.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="With --data, a column. Repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Or a folder of frames.")] = None,
    system: System = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of functions. Calls are printed as JSON lines.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Anything that data.path takes.")] = None,
    split: Split = None,
    media_root: MediaRoots = None,
    question: Question = None,
    answer: Answer = None,
    limit: Limit = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A score beside the usual ones, such as anls. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --data by default answers.jsonl, or the next free name.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    nproc: Annotated[int, typer.Option(min=1, metavar="N", help="Ranks that share the rows, each with a GPU.")] = 1,
    batch_size: BatchSize = Asking.batch_size,
    max_new_tokens: MaxNewTokens = Decoding.max_new_tokens,
    temperature: Temperature = Decoding.temperature,
    top_p: TopP = Decoding.top_p,
    top_k: TopK = None,
    repetition_penalty: RepetitionPenalty = Decoding.repetition_penalty,
    seed: Seed = Decoding.seed,
    base: Base = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = None,
) -> None:
    """Answer one prompt, or every row of a dataset and score the answers. The same command again goes on."""
    decoding = Decoding(max_new_tokens, temperature, top_p, top_k, repetition_penalty, seed)
    if data is None and prompt is None:
        raise UserError("Give a question with --prompt, or an annotation file with --data.")
    if data is None and (split or limit or question or answer or metric or nproc > 1):
        raise UserError(
            "--split, --limit, --question, --answer, --metric and --nproc are for --data. "
            "Give that too, or leave them out."
        )
    if data is not None and (video or any(path.is_file() for path in image or ())):
        raise UserError("The rows of --data name their own media. Leave out --image and --video, or name a column.")
    if data is not None and tools:
        raise UserError("The rows of --data name their own tools. Leave out --tools.")
    metrics = _metrics(metric)

    from megatron_patch.errors import printable
    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file, json_lines
    from megatron_patch.inference.placement import placement

    warn_of_repeats(settings := settings or [])
    of_data = [setting for setting in settings if "=" in setting]  # the model judges the others
    rows = parse_config([*of_data, f"data.path={data or ''}"]).data
    system, rows.system = rows.system if system is None else system, None
    rows = with_options(rows, question=question, answer=answer, image=data and image, media_root=media_root)
    files = [] if data else [*(image or []), *(video or []), *filter(None, [tools])]
    inputs = Inputs(files=files, models=[model, base], data=rows)
    out = free_file(out, overwrite, "answers.jsonl", inputs) if data is not None or out else None
    where = placement(device, dtype)

    from megatron_patch.inference.answering import DatasetJob
    from megatron_patch.inference.chat_model import check_answer_length, open_chat_model
    from megatron_patch.inference.generation import answer_batch
    from megatron_patch.inference.questions import one_row
    from megatron_patch.inference.selection import Selection

    if data is not None and out is not None:
        asking = Asking(decoding, Wording(prompt, system), batch_size, metrics)
        job = DatasetJob(model, base, settings, *where, asking, Selection(rows, split, limit), out, overwrite)
        if report := job.run(nproc):
            typer.echo(printable(f"{report}\n\nWrote {out}."))
        return

    row = one_row(prompt or "", image or [], video or [], rows, tools)
    chat = open_chat_model(model, *where, base=base, settings=settings)
    check_answer_length(chat, max_new_tokens)
    (line,) = (each.line for each in answer_batch(chat, Asking(decoding, Wording(system=system)), [row]))
    if "error" in line:
        raise UserError(f"Cannot ask this: {line['detail'].rstrip('.')}.")
    if "reasoning" in line:
        typer.echo(printable(f"<think>\n{line['reasoning']}\n</think>"), err=True)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in line.get("tool_calls", ())]
    typer.echo(printable("\n".join(filter(None, [line["answer"], *calls]))))
    if not line["finished"]:
        typer.echo(f"The answer was cut at --max-new-tokens {max_new_tokens}.", err=True)
    if out:
        with json_lines(out, overwrite) as write:
            write(line)


def evaluate(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL... [KEY=VALUE]...",
            help="Hub ids, exports, adapters, checkpoints or runs, and keys such as parallel.tensor=2.",
        ),
    ],
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Anything that data.path takes. By default a run's validation rows."),
    ] = None,
    split: Split = None,
    limit: Limit = None,
    all_checkpoints: Annotated[
        bool, typer.Option("--all-checkpoints", help="Take every checkpoint of each run that is named.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also generate answers, and score them, such as by anls. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSON, with the predictions beside it. With --metric, evaluation.json."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files if they exist.")] = False,
    nproc: Nproc = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Follows each row's question.")] = None,
    system: System = None,
    media_root: MediaRoots = None,
    question: Question = None,
    answer: Answer = None,
    image: ImageColumns = None,
    batch_size: BatchSize = Asking.batch_size,
    max_new_tokens: MaxNewTokens = Decoding.max_new_tokens,
    temperature: Temperature = Decoding.temperature,
    top_p: TopP = Decoding.top_p,
    top_k: TopK = None,
    repetition_penalty: RepetitionPenalty = Decoding.repetition_penalty,
    seed: Seed = Decoding.seed,
    base: Base = None,
    device: Annotated[Device | None, typer.Option(case_sensitive=False, help="The same as runtime.device.")] = None,
    dtype: DtypeOption = None,
) -> None:
    """Give each model's loss and token accuracy on a dataset, score its answers, and compare it with the first."""
    from megatron_patch import api

    decoding = Decoding(max_new_tokens, temperature, top_p, top_k, repetition_penalty, seed)
    asking = Asking(decoding, Wording(prompt, system), batch_size, _metrics(metric))
    if dtype and dtype not in _PRECISIONS:
        raise UserError(f"The loss cannot be computed in {dtype}. Choose --dtype {' or '.join(_PRECISIONS)}.")
    models = [word for word in words if "=" not in word or os.path.isdir(word)]  # noqa: PTH112 (a name may be too long)
    warn_of_repeats(settings := [word for word in words if word not in models])
    options = {
        "data.question": question,
        "data.answer": answer,
        "data.image": image,
        "data.media_root": list(map(str, media_root or ())),
        "runtime.device": device and device.value,
        "train.precision": dtype and _PRECISIONS[dtype],
    }
    keys = read_keys([*settings, *([] if data is None else [f"data.path={data}"])])
    keys |= {name: value for name, value in options.items() if value}
    result = api.evaluate_command(
        models,
        keys,
        asking,
        split=split,
        limit=limit,
        base=base,
        all_checkpoints=all_checkpoints,
        writes=bool(out or metric),
        out=out,
        overwrite=overwrite,
        nproc=nproc,
    )
    if os.environ.get("RANK", "0") == "0":
        typer.echo(result.text)


def _metrics(names: Sequence[str] | None) -> tuple[str, ...]:
    from megatron_patch.inference.scoring import choose_metrics

    return choose_metrics(names or ())
