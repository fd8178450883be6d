"""Time and memory of `convert`, both ways, on Qwen2-VL-2B's full config with random weights."""

import argparse
import functools
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import load_file

from megatron_patch.errors import UserError
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import silence_expected_warnings
from toolkits.benchmarks.measure import describe_machine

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


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a Hugging Face folder to convert instead")
    parser.add_argument("--scratch", type=Path, help="a folder with room for four copies of the model")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    import transformers.models.qwen2_vl.modeling_qwen2_vl

    import megatron_patch.models.conversion  # noqa: F401
    from megatron_patch.api import convert

    transformers.logging.disable_progress_bar()
    print(describe_machine())
    with TemporaryDirectory(dir=options.scratch) as scratch:
        source, megatron, back = (
            options.model or Path(scratch, "source"),
            Path(scratch, "megatron"),
            Path(scratch, "back"),
        )
        if not options.model:
            _in_own_process(functools.partial(_write_random, source))
        jobs: dict[str, Callable[[], object]] = {
            "to Megatron": functools.partial(convert, str(source), megatron),
            "to Hugging Face": functools.partial(convert, str(megatron), back),
            "transformers, load and save": functools.partial(_load_and_save, source, Path(scratch, "peer")),
        }
        results = {name: _in_own_process(job) for name, job in jobs.items()}
        _check_equal(source, back)
        size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    print(f"{size / 1e9:.1f} GB of weights came back bit-exact.\n  {'':28} seconds  peak GB above the imports")
    for name, (seconds, peak) in results.items():
        print(f"  {name:28} {seconds:7.1f}  {peak / 1e9:5.2f}")


def _in_own_process(job: Callable[[], object]) -> tuple[float, int]:
    def measured() -> tuple[float, int]:
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        job()
        return time.perf_counter() - start, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    return run_ranks(Launch("cpu", 1, False), measured)


def _write_random(folder: Path) -> None:
    """As one large file, which is the harder case."""
    config = transformers.AutoConfig.for_model(**QWEN2_VL_2B)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.view(torch.int16).random_(0, 1 << 14)  # finite values, several times faster than normal_()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(QWEN2_VL_2B))


def _load_and_save(source: Path, destination: Path) -> None:
    transformers.AutoModelForImageTextToText.from_pretrained(source).save_pretrained(destination)


def _check_equal(source: Path, back: Path) -> None:
    ours, theirs = (
        {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
        for folder in (back, source)
    )
    if ours.keys() != theirs.keys() or not all(ours[name].equal(value) for name, value in theirs.items()):
        raise UserError("The round trip changed the tensors.")
