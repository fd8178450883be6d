"""`step --packing`: whole runs on short samples, with and without packing, at as many samples per step."""

import functools
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from megatron_patch import api
from megatron_patch.checkpoint.runs import read_metrics
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.runtime.launch import Launch, run_ranks
from toolkits.benchmarks.measure import Timing, print_comparison
from toolkits.benchmarks.step_workload import write_model

SEQ_LENGTH, PACKS, SAMPLES_PER_PACK = 2048, 2, 20
SAMPLE_TOKENS, ANSWER_LETTERS = 100, 20  #: each letter is a token
PACKED = "packed"
WAYS = {
    PACKED: ["data.packing=true", f"train.global_batch_size={PACKS}"],
    "unpacked (the default)": [f"train.global_batch_size={PACKS * SAMPLES_PER_PACK}"],
}


def compare_packing(size: str, precision: str, runs: int, rounds: int, settings: list[str]) -> None:
    """The ways take turns, and each run's first step is left out."""
    seconds: dict[str, tuple[float, ...]] = dict.fromkeys(WAYS, ())
    sizes = set()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_ranks(Launch("cpu", 1, False), functools.partial(write_model, folder / "model", size, precision))
        shards = _write_shards(folder, (runs + 1) * PACKS * SAMPLES_PER_PACK)
        common = [f"model.path={folder / 'model'}", f"data.path={shards}", f"data.seq_length={SEQ_LENGTH}", *settings]
        for turn in range(rounds):
            for name, keys in WAYS.items():
                with TemporaryDirectory(dir=folder) as run:
                    api.train_command([*common, *keys, f"run.dir={run}", "run.tensorboard=false"], nproc=1)
                    lines = read_metrics(Path(run))[1:]
                seconds[name] += tuple(line["step_seconds"] for line in lines)
                sizes |= {(line["samples"], line["tokens"]) for line in lines}
                print(f"Round {turn + 1}: {name} is done.\n", flush=True)
    ((samples, tokens),) = sizes  # or the ways did different work
    timings = {name: Timing(values) for name, values in seconds.items()}
    title = f"A step of {samples} samples of {tokens // samples} tokens"
    print_comparison(title, timings, peer=PACKED, work=tokens, unit="tokens/s")


def _write_shards(folder: Path, count: int) -> Path:
    """The question takes the tokens that the picture, the template and the answer leave."""
    Image.effect_noise((56, 56), 64).save(folder / "picture.png")
    (batch,) = api.open_loader(_write_rows(folder, 1, question_letters=1), folder / "model", repeat=False)
    rows = _write_rows(folder, count, question_letters=1 + SAMPLE_TOKENS - batch.text.shape[1])
    write_dataset([rows], folder / "shards", workers=0, progress=False)
    return folder / "shards"


def _write_rows(folder: Path, count: int, question_letters: int) -> Path:
    rng = random.Random(0)
    with (path := folder / f"{count}.jsonl").open("w") as file:
        for _ in range(count):
            question, answer = ("".join(rng.choices("abcdefgh", k=k)) for k in (question_letters, ANSWER_LETTERS))
            file.write(json.dumps({"image": "picture.png", "question": question, "answer": answer}) + "\n")
    return path
