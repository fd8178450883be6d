"""What the commands do. This is where a checkpoint meets its family and its task.

Megatron is imported inside the functions: after the device is chosen, and before ranks are forked.
"""

import functools
import importlib.util
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from megatron_patch.checkpoint.runs import exported_step, read_metrics
from megatron_patch.config.data import READING_KEYS
from megatron_patch.config.keys import Limit, checked
from megatron_patch.config.parse import build_config, by_entry, parse_config, read_keys
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.files import require_free
from megatron_patch.inference.decoding import Asking, Decoding, Wording
from megatron_patch.planning.cards import read_card
from megatron_patch.registry import TASKS, resolved
from megatron_patch.runtime.gpus import order_kernel_launches, require_compiler
from megatron_patch.runtime.process import (
    collector_paused,
    gpu_count,
    launcher_ranks,
    select_device,
    silence_expected_warnings,
)
from megatron_patch.training.callbacks import Callback, relayed
from megatron_patch.training.request import Request, read_request
from megatron_patch.training.starts import export_status, read_ending

if TYPE_CHECKING:
    from megatron_patch.evaluation.results import Evaluation
    from megatron_patch.inference.loaded import LoadedModel
    from megatron_patch.runtime.launch import Launch
    from megatron_patch.tasks.chat.samples import Batch
    from megatron_patch.training.estimate import DryRun
    from megatron_patch.training.plan import Plan
    from megatron_patch.verification.run import Verdict


def open_loader(
    data: str | Path | Sequence[str | Path],
    model: str | Path,
    split: str = "train",
    batch_size: int = 1,
    workers: int = 0,
    shuffle: bool = True,
    repeat: bool = True,
    max_pixels: int | None = None,
    seq_length: int | None = None,
    decode: str = "exact",
    **keys: Any,
) -> Iterable["Batch"]:
    """Batches of `data` as `model` takes them. It needs no process group and never packs.

    Without `seq_length`, a sample may be as long as the model's context. `keys` are those of
    `ChatTaskEncoder.from_pretrained`, and those that mix datasets and read annotations.
    """
    from megatron_patch.data.temporary_shards import temporary_data
    from megatron_patch.tasks.chat import encoder

    keys |= {"max_pixels": max_pixels, "seq_length": seq_length, "decode": decode}
    of_data = {name: keys.pop(name) for name in ("weights", "val_path", *READING_KEYS) if name in keys}
    of_data["bit_depth"] = keys.get("bit_depth")  # which also serves datasets that are read in place
    listing = parse_config([f"data.{name}={_as_argument(value)}" for name, value in {"path": data, **of_data}.items()])
    inputs, config = encoder.open_inputs(model, keys)
    config = replace(config, shuffle=shuffle, packing=False, workers=workers)
    with ExitStack() as cleanup:
        path = cleanup.enter_context(temporary_data(listing.data))
        loader = encoder.open_loader(path, inputs, config, split=split, batch_size=batch_size, repeat=repeat)
        weakref.finalize(loader, cleanup.pop_all().close)
    return loader


@dataclass(frozen=True)
class Result:
    """What `train` returns."""

    dir: Path
    export: Path | None  #: None if a signal or the time limit stopped the run
    metrics: list[dict[str, Any]]  #: the lines of metrics.jsonl


def train(
    recipe: str | Path | None = None,
    keys: Mapping[str, Any] | None = None,
    *,
    nproc: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """`megatron-patch train`, from Python. `recipe` may also be a run's folder, and `keys` maps dotted keys to values.

    The ranks are processes of their own, but `callbacks` run in this one. Under torchrun, those of rank 0 run.
    """
    request, nproc = _read_training(_as_arguments(recipe, keys), nproc)
    _train(request, nproc, callbacks, export=True)
    run_dir = Path(request.config.run.dir)
    export = None if exported_step(run_dir) is None else run_dir / "hf"
    return Result(run_dir, export, read_metrics(run_dir))


def _as_arguments(recipe: str | Path | None, keys: Mapping[str, Any] | None) -> list[str]:
    typed = [f"{key}={_as_argument(value)}" for key, value in by_entry(keys or {}).items()]
    return typed if recipe is None else [str(recipe), *typed]


def _as_argument(value: Any) -> str:
    if isinstance(value, list | tuple):
        quoted = (str(item).replace('"', '""') for item in value)
        return "[" + ",".join(f'"{item}"' for item in quoted) + "]"
    return "null" if value is None else str(value)


def train_command(
    arguments: Sequence[str], nproc: int | None = None, callbacks: Sequence[Callback] = (), *, export: bool = True
) -> int:
    """`arguments` are the command's: an optional recipe or run folder, and keys. Returns its exit status."""
    return _train(*_read_training(arguments, nproc), callbacks, export)


def _read_training(arguments: Sequence[str], nproc: int | None) -> tuple[Request, int | None]:
    """And the ranks to start. A layout that the run chose itself does not limit those: it takes every GPU again."""
    request = read_request(arguments, ranks := nproc or launcher_ranks())
    if ranks is None and request.planned_for:
        nproc = (request.config.runtime.device != "cpu" and gpu_count()) or request.planned_for
        request = read_request(arguments, nproc)
    return request, nproc


def _train(request: Request, nproc: int | None, callbacks: Sequence[Callback], export: bool) -> int:
    with collector_paused():  # the imports would spend a seventh of their time looking for garbage
        from megatron_patch.runtime.launch import run_ranks

        launch = _plan_launch(request.config, nproc)
        _check_training(request, launch.device, launch.ranks)
        from megatron_patch.training.run import run_training

        resolved(TASKS[request.config.train.task or "chat"].task)  # imported once, rather than in each forked rank
    with relayed(callbacks) as relay:
        return run_ranks(launch, functools.partial(run_training, request, launch.device, relay, export))


def export_command(arguments: Sequence[str]) -> None:
    """`arguments` are those of `train`, and serve to find the run."""
    asked = read_request(arguments).config.run
    run_dir = Path(asked.dir)
    if not read_ending(run_dir):
        if export_status(run_dir) == "exported":
            raise UserError(f"{run_dir} is exported already. `train {run_dir}` writes a damaged export again.")
        raise UserError(f"{run_dir} holds no run whose training has ended. To export a checkpoint, use `convert`.")
    config = read_request([str(run_dir)]).config
    if asked.export not in (None, config.run.export):
        raise UserError(f"This run has run.export={config.run.export}. To export another checkpoint, use `convert`.")
    select_device("cpu")
    from megatron_patch.training.finishing import finish_alone

    finish_alone(config)


def dry_run(arguments: Sequence[str], nproc: int | None = None) -> str:
    return dry_run_command(arguments, nproc).text


def dry_run_command(arguments: Sequence[str], nproc: int | None = None, gpu: str | None = None) -> "DryRun":
    """Checks the keys, the model, the data and any run that they would resume, on any machine."""
    card = None if gpu is None else read_card(gpu)
    request, nproc = _read_training(arguments, nproc)
    device: str = request.config.runtime.device
    if card and device == "cpu":
        raise UserError("--gpu has no effect with runtime.device=cpu. Set runtime.device=cuda, or remove one.")
    if device != "cpu":
        found = select_device("auto")  # without GPUs, this also keeps their packages from being imported
        device = "cuda" if card or device == "cuda" else found
    local, fewest = gpu_count() if device == "cuda" and not card else 0, request.config.parallel.fewest_ranks
    ranks = nproc or launcher_ranks() or max(fewest, local - local % fewest)
    _check_training(request, device, ranks)
    from megatron_patch.training.estimate import estimate_run

    return estimate_run(request, device, ranks, card)


def plan(
    recipe: str | Path | None = None,
    keys: Mapping[str, Any] | None = None,
    *,
    gpus: int,
    gpu: str,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> "Plan":
    """`megatron-patch plan`, from Python. `recipe` and `keys` are those of `train`."""
    return plan_command(_as_arguments(recipe, keys), gpus, gpu, None if out is None else Path(out), overwrite)


def plan_command(arguments: Sequence[str], gpus: int, gpu: str, out: Path | None, overwrite: bool) -> "Plan":
    from megatron_patch.data.checks import check_keys

    gpus, card = checked(Annotated[int, Field(ge=1, le=2**16)], gpus, f"--gpus {gpus}"), read_card(gpu)
    if out and os.path.lexists(out) and not (overwrite and out.is_file()):
        raise UserError(f"{out} already exists. Choose another --out{', or add --overwrite' * out.is_file()}.")
    request = read_request(arguments, gpus)
    if request.config.data.paths:
        check_keys(request.config.data)
    silence_expected_warnings()
    with collector_paused():
        select_device("auto")
        from megatron_patch.training.plan import plan_run

    return plan_run(request, gpus, card, out)


def verify(
    config: Config, nproc: int | None = None, layers: int | None = None, tolerance: float | None = None
) -> "Verdict":
    from megatron_patch.runtime.launch import run_ranks

    strictest = replace(config.train, precision=config.train.precision or "fp32")
    launch = _plan_launch(replace(config, train=strictest), nproc)
    from megatron_patch.verification.run import run_verification

    return run_ranks(launch, functools.partial(run_verification, config, launch.device, layers, tolerance))


def evaluate(
    models: str | Path | Sequence[str | Path],
    data: str | Path | Sequence[str | Path] | None = None,
    keys: Mapping[str, Any] | None = None,
    *,
    metrics: str | Sequence[str] = (),
    split: str | None = None,
    limit: int | None = None,
    all_checkpoints: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    nproc: int | None = None,
    prompt: str | None = None,
    system: str | None = None,
    batch_size: int = Asking.batch_size,
    base: str | Path | None = None,
    **decoding: Any,
) -> "Evaluation":
    """`megatron-patch evaluate`, from Python. `keys` maps dotted keys to values, and `decoding` takes the command's
    options, such as `max_new_tokens`. Without `out`, nothing is written, and a stopped call cannot go on.
    """
    from megatron_patch.inference.scoring import choose_metrics

    for name, count in {"limit": limit, "nproc": nproc, "batch_size": batch_size}.items():
        checked(Limit | None, count, f"{name}={count}")
    given = {**(keys or {}), **({} if data is None else {"data.path": data})}
    return evaluate_command(
        [str(models)] if isinstance(models, str | Path) else list(map(str, models)),
        read_keys([f"{key}={_as_argument(value)}" for key, value in by_entry(given).items()]),
        Asking(Decoding.of(decoding), Wording(prompt, system), batch_size, choose_metrics(metrics)),
        split=split,
        limit=limit,
        base=None if base is None else str(base),
        all_checkpoints=all_checkpoints,
        writes=out is not None,
        out=None if out is None else Path(out),
        overwrite=overwrite,
        nproc=nproc,
    )


def evaluate_command(
    models: Sequence[str],
    keys: Mapping[str, Any],
    asking: Asking,
    *,
    split: str | None,
    limit: int | None,
    base: str | None,
    all_checkpoints: bool,
    writes: bool,
    out: Path | None,
    overwrite: bool,
    nproc: int | None,
) -> "Evaluation":
    """`keys` have been read. If it `writes` without `out`, it takes a free name."""
    if not models:
        raise UserError("Name a model: a hub id, an export, an adapter, a checkpoint or a run.")
    with collector_paused():
        from megatron_patch.runtime.launch import run_ranks

        launch = _plan_launch(build_config(keys), nproc)
        from megatron_patch.evaluation import request as requests
        from megatron_patch.evaluation.run import run_evaluation

    request = requests.read_request(models, keys, asking, split, limit, base, all_checkpoints)
    request = request.writing(out, overwrite) if writes else request
    return run_ranks(launch, functools.partial(run_evaluation, request, launch.device))


def load_model(
    path: str | Path, *, base: str | Path | None = None, device: str = "auto", dtype: str | None = None, **keys: Any
) -> "LoadedModel":
    """A hub id, export, adapter, checkpoint or run, in transformers in this process, for its `generate`.

    `keys` are `data.*` keys without the prefix, such as `max_pixels`.
    """
    from megatron_patch.inference.placement import placement

    silence_expected_warnings()
    device = checked(Literal["auto", "cpu", "cuda"], str(device), f"device={device}")
    dtype = dtype and str(dtype).removeprefix("torch.")
    where = placement(device, checked(Literal["bfloat16", "float16", "float32"] | None, dtype, f"dtype={dtype}"))
    from megatron_patch.inference.chat_model import open_chat_model
    from megatron_patch.inference.loaded import LoadedModel

    if name := next((name for name in keys if name in READING_KEYS), None):
        raise UserError(f"{name} is for annotation files. Give `generate` the prompt, its media and any system prompt.")
    settings = [f"data.{name}={_as_argument(value)}" for name, value in by_entry(keys).items()]
    return LoadedModel(open_chat_model(str(path), *where, base=None if base is None else str(base), settings=settings))


def convert(
    source: str,
    destination: Path,
    dtype: str | None = None,
    *,
    adapter: bool = False,
    format: str | None = None,
    base: str | None = None,
) -> str:
    """Returns the name of the format that it wrote. Only a plain Hugging Face model becomes a Megatron checkpoint."""
    require_free(destination)
    if adapter and format:
        raise UserError("--adapter writes PEFT's format, so --format does not apply. Keep one.")
    from megatron_patch.checkpoint.hub import fetch
    from megatron_patch.checkpoint.huggingface import is_adapter
    from megatron_patch.models.conversion import write_huggingface, write_megatron
    from megatron_patch.models.notes import conversion_notes
    from megatron_patch.models.start import open_model
    from megatron_patch.models.tuning.peft_export import serving_note, write_adapter

    # A checkpoint holds its base's weights itself, so there `base` only changes what its adapter will name.
    moved = base if adapter and not is_adapter(fetch(source, weights=False)) else None
    model = open_model(source, None if moved else base)
    notes = conversion_notes(source, model)
    if adapter:
        write_adapter(model, destination, dtype, base=moved)
        kind, notes = "PEFT adapter", [*notes, *filter(None, [serving_note(model)])]
    elif model.location.manifest or model.adapter or format:
        write_huggingface(model, destination, dtype, format)
        kind = "Hugging Face"
    elif dtype:
        raise UserError("--dtype applies to an export. A Megatron checkpoint keeps each tensor's type.")
    else:
        write_megatron(model, destination)
        kind = "Megatron"
    for note in notes:
        print(note)
    return kind


def _plan_launch(config: Config, nproc: int | None) -> "Launch":
    from megatron_patch.runtime.launch import plan_launch, refuse

    silence_expected_warnings()
    if config.train.precision == "fp32":  # or Transformer Engine, cuDNN and NVIDIA's images would round to TF32
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    parallel, runtime = config.parallel, config.runtime
    try:
        device = select_device(runtime.device)
        if device == "cuda":
            require_compiler()
            order_kernel_launches(splits_layers=parallel.tensor * parallel.context > 1)
    except UserError as error:
        refuse(error, runtime.timeout_minutes)
    return plan_launch(device, nproc, parallel.fewest_ranks, runtime.timeout_minutes)


def _check_training(request: Request, device: str, ranks: int) -> None:
    from megatron_patch.data.checks import check_keys

    config = request.config
    if not config.data.paths:
        raise UserError("Set data.path to an annotation file or a folder of shards.")
    check_keys(config.data)
    if config.run.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("run.wandb_project needs the wandb package. Install it with `pip install wandb`.")
    if not (request.layout_is_open and (device == "cuda" or config.runtime.memory_gib)):  # or the model decides
        config.data_parallel_size(ranks)
