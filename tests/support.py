"""Tiny checkpoints and data, and ways to run jobs on real ranks forked from the test process."""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from PIL import Image
from safetensors.torch import load_file, save_file

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.demo.tiny import tiny_sizes, write_random_weights, write_tiny_model
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_model, open_start
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.reference import ReferenceWeights
from tests.families.internvl.building import write_internvl
from tests.families.smolvlm.building import write_smolvlm

ROOT = Path(__file__).parent.parent
FAMILIES = ["qwen2_vl", "qwen2_5_vl"]
WRITERS = {
    "internvl": write_internvl,
    "internvl_chat": write_internvl,
    "idefics3": write_smolvlm,
    "smolvlm": write_smolvlm,
}


def noisy_model(folder, family="qwen2_5_vl", dtype=torch.float32, **settings):
    """Fresh biases are 0 and norms 1, which would hide a swapped or unreduced one."""
    settings = {"num_hidden_layers": 4, "torch_dtype": str(dtype).removeprefix("torch."), **settings}
    WRITERS.get(family, write_tiny_model)(folder, family, **settings)
    generator = torch.Generator().manual_seed(1)

    def noisy(name, value):
        if name.endswith(".A_log"):  # as drawn, nearly every head forgets its state within a token or two
            value = torch.linspace(-4, 0, len(value))
        is_router = name.endswith("mlp.gate.weight")  # its choices should be far from ties
        spread = 0.2 if value.ndim == 1 or is_router else 0.04
        return (value + spread * torch.randn(value.shape, generator=generator)).to(dtype)

    rewrite_tensors(folder, lambda tensors: {name: noisy(name, value) for name, value in tensors.items()})
    return folder


def shrunk_release(fixtures, name, folder):
    """A released model's tokenizer, template, processor settings and vocabulary, with small layers."""
    shutil.copytree(
        fixtures / "models" / name, folder, ignore=shutil.ignore_patterns("*.index.json"), copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    for file in ("vocab.json", "merges.txt"):
        shutil.copyfile(fixtures / "models/Qwen2-VL-2B-Instruct" / file, folder / file)
    config = json.loads((folder / "config.json").read_text())
    sizes = tiny_sizes(config["model_type"])
    sizes["vision_config"] = config["vision_config"] | sizes["vision_config"]
    generation = (folder / "generation_config.json").read_bytes()
    write_random_weights(folder, config | sizes)
    (folder / "generation_config.json").write_bytes(generation)
    return folder


def read_tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def rewrite_tensors(folder, change):
    tensors = change({name: value.clone() for name, value in read_tensors(folder).items()})
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert torch.equal(actual[name], value), name


def write_annotations(folder, rows=24, images=True, seed=0):
    """Rows of unequal length; two in three have an image."""
    rng, pixels = random.Random(seed), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(rows):
            media = [f"{number}.png"] if images and number % 3 else []
            for name in media:
                shape = (rng.choice([56, 84]), rng.choice([56, 112]), 3)
                Image.fromarray(pixels.integers(0, 256, shape, dtype=np.uint8)).save(folder / name)
            question = "<image>" * len(media) + f"Row {number}" + "?" * rng.randint(1, 20)
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "ab" * rng.randint(1, 9)}]
            file.write(json.dumps({"messages": turns, "images": media}) + "\n")
    return folder / "rows.jsonl"


def write_shards(folder, val_fraction=0.0, **options):
    annotations = write_annotations(folder / "source", **options)
    write_dataset([annotations], folder / "shards", val_fraction=val_fraction, workers=0, progress=False)
    return folder / "shards"


def run_settings(model, data, run_dir, settings=""):
    defaults = "runtime.device=cpu data.workers=0 data.seq_length=128 run.tensorboard=false optimizer.lr=1e-3"
    return [f"model.path={model}", f"data.path={data}", f"run.dir={run_dir}", *defaults.split(), *settings.split()]


def train(model, data, run_dir, settings="", nproc=None):
    api.train_command(run_settings(model, data, run_dir, settings), nproc)
    return read_metrics(run_dir)


def gradients(settings, nproc=1, batches=None, reference=None):
    """The loss of one global batch on real ranks, and each trained tensor's gradient under its name in the rules.

    `batches` are the micro-batches, or a function from the task to them; each data-parallel rank takes a consecutive
    share. By default they are the first step of `data.path`. A new adapter is noisy, and does not drop out.
    `reference` is the folder of the model that stands for the start, if the task compares with that.
    """
    config = parse_config(["runtime.device=cpu", "data.workers=0", *settings])
    job = functools.partial(_gradients_on_rank, config, batches, reference)
    loss, arrays = run_ranks(Launch("cpu", nproc, False), job)
    return loss, {name: torch.from_numpy(array) for name, array in arrays.items()}


def _gradients_on_rank(config, batches, reference):
    everyone, source = long_timeout_group(), open_start(config, verifying=True)
    task = make_task(source, config)
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    rank, replicas = groups.megatron.dp.rank(), groups.layout.data
    if not groups.reads_data:
        own = []
    elif batches is None:
        own = task.loader(config.data.path, rank, replicas).next_step().batches
    else:
        batches = batches(task) if callable(batches) else batches
        own = batches[rank * len(batches) // replicas : (rank + 1) * len(batches) // replicas]
    model_parallel_cuda_manual_seed(config.train.seed)
    engine = Engine(task, groups)
    optimizer = Optimizer(engine, config.optimizer)
    optimizer.load_weights(source.weights)
    if task.has_reference:
        ReferenceWeights(optimizer).read(open_model(str(reference)).weights)
    micro_batches = share(prepare(task, own, groups.device), groups)
    for _ in range(2 if groups.layout.overlap else 1):  # Megatron only overlaps from the second step on
        loss = engine.forward_backward(micro_batches).item()
    labels = sum(each.labelled for each in micro_batches) if groups.reads_data else 0
    blocks = [(block.key, block.global_offset, block.data.clone()) for block in optimizer.gradient_blocks()]
    losses, labels, blocks = zip(*from_all_ranks(everyone, (loss, labels, blocks)), strict=True)
    rules = {rule.key: rule for rule in [*source.mapping.rules, *(rule for rule, _ in engine.tuning.added.values())]}
    fused = {key: torch.full(rules[key].shape, torch.nan) for key in engine.tuning.trained}
    for key, offset, values in (block for some in blocks for block in some):
        view = fused[key][tuple(slice(at, at + size) for at, size in zip(offset, values.shape, strict=True))]
        if not view.isnan().all():
            assert (view - values).nan_to_num().abs().max() <= 1e-6 * values.abs().max(), f"copies of {key} differ"
        view.copy_(values)
    assert not any(tensor.isnan().any() for tensor in fused.values()), "a trained tensor has no gradient on any rank"
    named = {name: part.numpy() for key, tensor in fused.items() for name, part in rules[key].split(tensor).items()}
    return sum(losses) / sum(labels), named


def read_metrics(run_dir, having="loss"):
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]


def run_python(*arguments, cwd=ROOT, timeout=240):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
