"""Stores what a commit's own code writes, and what it makes of that afterwards.

    python -m tests.released.freeze COMMIT FORMAT_VERSION

First add the release's runs to `RUNS`, and afterwards its commit to `RELEASES` in stored.py. It works in /srv/released
unless --folder names another neutral path. Never freeze a release again to make a test pass.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# Before torch is imported: ranks are forked from this process, which must stay at one thread.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

from tests.released import models
from tests.released.observing import command, read_metrics, read_samples, read_weights
from tests.released.sources import Sources, write_blend
from tests.released.stored import HERE

STOP_AT, STEPS = 3, 8
COMMON = f"runtime.device=cpu data.workers=0 run.tensorboard=false train.steps={STEPS}"
FAST = "optimizer.lr=1e-2"  #: high enough that wrong moments or a wrong schedule show in the next loss
PACKED = "data.seq_length=112"  #: packing itself is left to the default, as the micro-batch size is in most runs
UNPACKED = "data.seq_length=112 data.packing=false"
#: By format version.
RUNS = {
    1: {
        "full": f"--nproc 2 model.path=models/chat data.path=shards/chat {PACKED} {FAST} train.global_batch_size=2",
        "blend": f"model.path=models/qwen2 data.path=blend.yaml {UNPACKED} {FAST} train.global_batch_size=4 "
        "train.micro_batch_size=2 optimizer.warmup_steps=5 train.seed=7",
        "annotations": f"model.path=models/qwen2 data.path=source/chat.jsonl data.val_fraction=0.2 {PACKED} {FAST} "
        "model.freeze=[tower]",
    },
    2: {
        "full": f"--nproc 2 parallel.tensor=2 model.path=models/qwen3 data.path=blend.yaml {PACKED} {FAST} "
        "train.global_batch_size=2",
        "lora": f"model.path=models/chat data.path=source/chat.jsonl data.val_fraction=0.2 {UNPACKED} {FAST} "
        "lora.rank=2 model.new_tokens=[ball,<seg>] train.global_batch_size=4 optimizer.schedule=linear",
        "lora_defaults": f"model.path=models/chat data.path=shards/chat {PACKED} lora.rank=2",
        "internvl": f"model.vision=models/dino model.language=models/llama data.path=shards/repeated {UNPACKED} {FAST} "
        "data.max_tiles=4 model.freeze=[tower] train.global_batch_size=4 train.micro_batch_size=2",
        # Its steps after the stop hold a whole pass over the regions.
        "captioner": f"model.vision=models/sam model.language=models/gpt2 data.path=shards/regions {FAST} "
        "regions.mixer_layers=1 train.global_batch_size=3",
        "locator": f"train.task=search model.path=models/chat data.path=regions.yaml {PACKED} {FAST} "
        "locator.query_size=8 locator.heat_width=8 locator.heat_heads=1 train.global_batch_size=6",
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("version", type=int, choices=RUNS, help="the format version that it released")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("/srv/released"),
        help="a new folder to work in, removed afterwards. Its path stays in the files, as that of an adapter's base",
    )
    options = parser.parse_args()
    socket.gethostname = lambda: "host"  # a run's lock file names the machine
    with code_of(options.commit), working_in(options.folder):
        write_data(options.version)
        write_models(options.version)
        runs = {name: f"{keys} {COMMON} run.dir=runs/{name}" for name, keys in RUNS[options.version].items()}
        for name, arguments in runs.items():
            start_and_stop(Path("runs", name), arguments)
        pack(HERE / f"{options.commit}.tar.xz")
        record = {"shards": read_all_shards(), "exports": export_all(), "runs": finish_all(runs)}
    (HERE / f"{options.commit}.json").write_text(as_json(record))


@contextlib.contextmanager
def code_of(commit):
    """Within it, megatron_patch is that of `commit`."""
    with tempfile.TemporaryDirectory() as export:
        archive = subprocess.check_output(["git", "archive", commit, "megatron_patch"], cwd=HERE.parent.parent)
        subprocess.run(["tar", "-x", "-C", export], input=archive, check=True)
        sys.path.insert(0, export)
        os.environ["PYTHONPATH"] = export
        yield
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "megatron_patch":
                assert module.__file__.startswith(export), f"{name} came from {module.__file__}"


@contextlib.contextmanager
def working_in(folder):
    folder.mkdir()
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        shutil.rmtree(folder)


def write_data(version):
    def shard(file, *options):
        command("shard", f"source/{file}", "--out", f"shards/{Path(file).stem}", "--max-rejected", 0, *options)

    sources, blend = Sources(Path("source")), {"shards/chat": 3, "shards/captions": 1}
    sources.write_chat()
    shard("chat.jsonl", "--val-fraction", 0.2)
    sources.write_captions()
    shard("captions.jsonl", "--val-fraction", 0.2)
    if version >= 2:
        sources.write_objects()
        shard("objects.jsonl")
        sources.write_meta_file()
        shard("repeated.json", "--val-fraction", 0.2)
        sources.write_regions()
        shard("regions.jsonl")
        write_blend(Path("regions.yaml"), {"shards/regions": 3, "shards/chat": 1}, val=["shards/regions"])
        blend["shards/objects"] = 2
    write_blend(Path("blend.yaml"), blend, val=["shards/chat", "shards/captions"])


def write_models(version):
    folder = Path("models")
    models.write_qwen(folder / "chat", "qwen2_5_vl", tied=False)
    command("convert", folder / "chat", "converted")
    if version == 1:
        models.write_qwen(folder / "qwen2", "qwen2_vl", tied=True)
    else:
        models.write_qwen(folder / "qwen3", "qwen3_vl", tied=True)
        models.write_dino(folder / "dino")
        models.write_llama(folder / "llama", tokenizer_folder=folder / "chat")
        models.write_captioner_parts(folder / "sam", folder / "gpt2")


def start_and_stop(run, arguments):
    """Stops it with SIGTERM, as a scheduler would, so that its keys hold no trace of the stop."""
    metrics = run / "metrics.jsonl"

    def signal_when_step_is_logged(event, details):
        appending = event == "open" and str(details[0]) == str(metrics) and details[1] == "a"
        if appending and len(read_metrics(run)) == STOP_AT - 1:
            signal.raise_signal(signal.SIGTERM)

    sys.addaudithook(signal_when_step_is_logged)  # the forked ranks inherit it
    command("train", *arguments.split())
    last = read_metrics(run)[-1]
    assert last["step"] == STOP_AT
    assert last["epoch"] % 1, f"{run} stopped between two passes, where a lost position might not show"


def pack(path):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz") as archive:
        for entry in sorted(Path().iterdir()):
            archive.add(entry, filter=without_owner)


def read_all_shards():
    record = {}
    for data in sorted([*Path().glob("shards/*"), *Path().glob("runs/*/shards"), Path("blend.yaml")]):
        if data.name != "regions":  # open_loader reads only conversations and documents
            splits = ["train", "val"] if data.is_file() or any(data.glob("val-*.tar")) else ["train"]
            record[str(data)] = {split: read_samples(data, "models/chat", split) for split in splits}
    return record


def export_all():
    record = {}
    for checkpoint in [Path("converted"), *sorted(Path("runs").iterdir())]:
        command("convert", checkpoint, export := Path("exports", checkpoint.name))
        record[str(checkpoint)] = read_weights(export)
    return record


def finish_all(runs):
    record = {}
    for name, arguments in runs.items():
        command("train", *arguments.split())
        run = Path("runs", name)
        assert read_metrics(run)[-1]["step"] == STEPS
        record[name] = {
            "arguments": arguments,
            "stopped_at": STOP_AT,
            "metrics": read_metrics(run),
            "exports": [export for export in ("hf", "adapter") if (run / export).exists()],
        }
    return record


def as_json(record):
    """With one line for each sample and each step."""
    text = json.dumps(record, indent=1)
    return re.sub(r'\{\s+"(key|step)":[^{}]*\}', lambda match: json.dumps(json.loads(match[0])), text) + "\n"


if __name__ == "__main__":
    main()
