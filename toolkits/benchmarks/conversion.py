"""Time and memory of `convert`, both ways, on Qwen2-VL-2B's full config with random weights.

With --experts, on three layers of Qwen3-VL-30B-A3B. The peak must then stay below twice the largest tensor plus one
output file, or the benchmark fails.

Each side runs in a process of its own, with its imports done, nothing waiting for the disk, and its input in the page
cache, or with --cold, out of it. `convert` checks that values are finite, writes or compares checksums, and flushes.
transformers maps its input and leaves its output in the page cache, so it is timed both so and with a flush.
"""

import argparse
import copy
import functools
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_patch.checkpoint.experts import ExpertLayout, stored_rows, stored_shapes
from megatron_patch.checkpoint.huggingface import SHARD_BYTES, SafetensorsFolder
from megatron_patch.errors import UserError
from megatron_patch.files import publish
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import silence_expected_warnings
from toolkits.benchmarks.measure import Timing, cpu_seconds, describe_machine

QWEN2_VL_2B = {
    "model_type": "qwen2_vl",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vision_config": {"hidden_size": 1536},
}
SMALL = {"num_hidden_layers": 4, "vision_config": {"hidden_size": 1536, "depth": 8}}  #: 1.2 GB
QWEN3_VL_30B_CUT = {  #: 5.1 GB
    "model_type": "qwen3_vl_moe",
    "tie_word_embeddings": False,
    "text_config": {
        "hidden_size": 2048,
        "head_dim": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "vision_config": {"depth": 2, "out_hidden_size": 2048, "deepstack_visual_indexes": [0]},
    "torch_dtype": "bfloat16",
}
PEER, FLUSHED_PEER = "transformers, load and save", "transformers, with a flush"
IMPORTS = {
    "megatron-patch": "import megatron_patch.models.start, megatron_patch.families.qwen2_vl.budgets",
    "transformers": "import transformers.models.auto.modeling_auto, transformers.models.qwen2_vl.modeling_qwen2_vl",
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a Hugging Face folder to convert instead")
    parser.add_argument("--small", action="store_true", help="fewer layers, for 1.2 GB")
    parser.add_argument("--experts", choices=["transposed", "fused", "separate"], help="a mixture in this layout")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="read each input from the disk")
    parser.add_argument("--scratch", type=Path, help="a folder with room for three copies of the model")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    for statement in IMPORTS.values():
        exec(statement)
    transformers.logging.disable_progress_bar()
    print(describe_machine())
    with TemporaryDirectory(dir=options.scratch) as scratch:
        source = options.model or Path(scratch, "source")
        if options.experts and not options.model:
            _in_own_process(functools.partial(_write_mixture, source, options.experts))
        elif not options.model:
            _in_own_process(functools.partial(_write_random, source, QWEN2_VL_2B | (SMALL if options.small else {})))
        rounds = [_one_round(source, Path(scratch), options.cold) for _ in range(options.runs)]
        size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
        stored = SafetensorsFolder(source).tensors.values()
        largest = max(math.prod(each.shape) * getattr(torch, each.dtype).itemsize for each in stored)
    timings = {name: Timing(tuple(each[name].seconds for each in rounds)) for name in rounds[0]}
    print(f"{size / 1e9:.1f} GB of weights came back bit-exact.")
    print(f"  {'':28} median s  spread  time / peer's  / flushed peer's  CPU s  peak GB above the imports")
    for name, timing in timings.items():
        plain, flushed = (timing.median / timings[peer].median for peer in (PEER, FLUSHED_PEER))
        figures = f"{timing.median:8.1f}  {timing.spread:6.0%}  {plain:12.2f}x  {flushed:15.2f}x"
        cpu = statistics.median(each[name].cpu_seconds for each in rounds)
        print(f"  {name:28} {figures}  {cpu:5.1f}  {max(each[name].peak_bytes for each in rounds) / 1e9:5.2f}")
    print("Starting Python and importing:", ", ".join(f"{name} {_start_up(name):.1f} s" for name in IMPORTS))
    if options.experts:
        peak = max(cost.peak_bytes for each in rounds for name, cost in each.items() if name.startswith("to "))
        limit = 2 * largest + SHARD_BYTES
        print(f"Our peak is {peak / 1e9:.2f} GB. Twice the largest tensor plus one file is {limit / 1e9:.2f} GB.")
        if peak >= limit:
            raise UserError("The conversion took too much memory.")


def _one_round(source: Path, scratch: Path, cold: bool) -> dict[str, Cost]:
    from megatron_patch.api import convert

    def measured(job: Callable[[str, Path], object], given: Path, made: Path) -> Cost:
        _set_page_cache(given, cold)
        return _in_own_process(functools.partial(job, str(given), made))

    megatron, back, peer = (scratch / name for name in ("megatron", "back", "peer"))
    results = {"to Megatron": measured(convert, source, megatron), "to Hugging Face": measured(convert, megatron, back)}
    _in_own_process(functools.partial(_check_equal, source, back))
    shutil.rmtree(megatron)
    shutil.rmtree(back)
    results[PEER] = cost = measured(_load_and_save, source, peer)
    start = time.perf_counter()
    publish(peer, back)
    results[FLUSHED_PEER] = cost._replace(seconds=cost.seconds + time.perf_counter() - start)
    shutil.rmtree(back)
    return results


def _set_page_cache(folder: Path, cold: bool) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def _in_own_process(job: Callable[[], object]) -> Cost:
    def measured() -> Cost:
        before, start, cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter(), cpu_seconds()
        job()
        peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return Cost(time.perf_counter() - start, cpu_seconds() - cpu, peak)

    return run_ranks(Launch("cpu", 1, False), measured)


def _start_up(name: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-W", "ignore", "-c", IMPORTS[name]], check=True, capture_output=True)
    return time.perf_counter() - start


def _write_random(folder: Path, keys: dict[str, Any]) -> None:
    """As one large file, which is the harder case."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.view(torch.int16).random_(0, 1 << 14)  # finite values, several times faster than normal_()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(keys))


def _write_mixture(folder: Path, layout: ExpertLayout) -> None:
    """transformers reads no separate experts for this model, so its times then include drawing random ones."""
    _write_random(folder, QWEN3_VL_30B_CUT)
    tensors = {}
    for name, value in load_file(path := folder / "model.safetensors").items():
        shapes, rows = stored_shapes(name, value.shape, layout), value.view(len(value), -1)
        for part, _, values in stored_rows(name, value.shape, layout, 0, rows):
            tensors[part] = values.view(shapes[part]).clone()
    save_file(tensors, path, {"format": "pt"})


def _load_and_save(source: str, destination: Path) -> None:
    transformers.AutoModelForImageTextToText.from_pretrained(source).save_pretrained(destination)


def _check_equal(source: Path, back: Path) -> None:
    ours, theirs = (
        {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
        for folder in (back, source)
    )
    if ours.keys() != theirs.keys() or not all(ours[name].equal(value) for name, value in theirs.items()):
        raise UserError("The round trip changed the tensors.")
