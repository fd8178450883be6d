"""The slowest data-parallel rank's cost over the mean, with and without balancing.

Large layouts are simulated: samples go through the real tokeniser, estimate and dealing, for Qwen2.5-VL-3B's shape.
Two real CPU ranks then train a small model, to show whether the estimate tracks time.
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

from PIL import Image

from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config
from megatron_patch.data.packing import balance
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import plan_launch, run_ranks
from megatron_patch.runtime.process import select_device
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.training.optimizer import Optimizer
from toolkits.benchmarks import media
from toolkits.benchmarks.measure import describe_machine
from toolkits.benchmarks.step_workload import SIZES

ROWS_PER_RANK = 8
AREA_SIGMA = 1.0  #: of the logarithm: one image in 44 has over seven times the median's pixels

type RankStep = tuple[float, float]  #: one rank's estimated cost and CPU seconds in one step


def image_sizes(median_pixels: int) -> Iterator[tuple[int, int]]:
    rng = random.Random(0)
    while True:
        area, aspect = median_pixels * rng.lognormvariate(0, AREA_SIGMA), rng.choice([1, 4 / 3, 3 / 4, 16 / 9])
        yield round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))


def imbalance(loads: Sequence[float]) -> float:
    return max(loads) / statistics.fmean(loads)


def simulated_costs(folder: Path) -> Iterator[float]:
    """One image and one answer to a row, with a median of 640x480 pixels and of 100 tokens."""
    sizes = write_tiny_model(folder, "qwen2_5_vl") / "config.json"
    sizes.write_text(json.dumps(json.loads(sizes.read_text()) | SIZES["3b"]))  # its weights are never read
    config = parse_config([f"model.path={folder}", "model.init=random", f"data.max_pixels={3584 * 28 * 28}"])
    task = ChatTask(open_start(config), config)
    encoder, rng = task.encoder(training=True), random.Random(1)
    for size in image_sizes(640 * 480):
        answer = "x" * min(400, round(rng.lognormvariate(math.log(100), 0.7)))  # a token per letter
        turns = (Turn("user", (Slot("image"), "Describe.")), Turn("assistant", (answer,)))
        (sample,) = encoder.tokenize("", Record("", "", 1, "chat", turns, (ImageEntry("image", *size),)), rng)
        yield task.cost(sample)


def simulate(costs: list[float], ranks: int) -> None:
    ratios: dict[str, list[float]] = {"in order": [], "balanced": [], "bound": []}
    seconds = []
    size = ranks * ROWS_PER_RANK
    for step in itertools.batched(costs[: len(costs) // size * size], size):
        start = time.process_time()
        bins = balance(step, ranks)
        seconds.append(time.process_time() - start)
        ratios["in order"].append(imbalance([sum(content) for content in itertools.batched(step, ROWS_PER_RANK)]))
        ratios["balanced"].append(imbalance([sum(step[index] for index in content) for content in bins]))
        # Some rank must take the dearest row, and at best the cheapest ones with it.
        ratios["bound"].append(max(1, (max(step) + sum(sorted(step)[: ROWS_PER_RANK - 1])) * ranks / sum(step)))
    print(f"\nDP {ranks}, simulated, {len(seconds)} steps; dealing takes {1e3 * statistics.median(seconds):.1f} ms")
    print("  slowest / mean    mean  median   worst")
    for name, values in ratios.items():
        print(f"  {name:14}  {statistics.fmean(values):6.3f}  {statistics.median(values):6.3f}  {max(values):6.3f}")


def time_ranks(config: Config, steps: int) -> dict[str, list[list[RankStep]]]:
    """Runs on each rank. CPU time leaves out the wait for the other rank, which would make the two look equal."""
    everyone, source = long_timeout_group(), open_start(config)
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    task = ChatTask(source, config)
    engine = Engine(task, groups)
    Optimizer(engine, config.optimizer).load_weights(source.weights)
    loaders = {}
    for name in ("in order", "balanced"):
        config.data.balance = name == "balanced"
        loaders[name] = task.loader(str(config.data.path), everyone.rank(), everyone.size())
    engine.forward_backward([task.micro_batch(None)])  # a warm-up
    results: dict[str, list[list[RankStep]]] = {name: [] for name in loaders}
    for _, (name, loader) in itertools.product(range(steps), loaders.items()):
        step = loader.next_step()
        micro_batches = [task.micro_batch(batch) for batch in step.batches]
        start = time.thread_time()
        engine.forward_backward(micro_batches)
        results[name].append(from_all_ranks(everyone, (step.cost, time.thread_time() - start)))
    return results


def run_two_ranks(folder: Path, steps: int) -> None:
    tower = {"hidden_size": 160, "depth": 2, "num_heads": 2, "intermediate_size": 432, "fullatt_block_indexes": [1]}
    decoder = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 16}
    model = write_tiny_model(folder / "model", "qwen2_5_vl", vision_config=tower | {"out_hidden_size": 256}, **decoder)
    paths = [folder / f"{number}.jpg" for number in range(2 * ROWS_PER_RANK * steps)]
    for path, size in zip(paths, image_sizes(256 * 256), strict=False):
        Image.new("RGB", size, "grey").save(path)
    keys = [f"model.path={model}", f"data.path={media.write_shards(folder, 'image', paths)}", "runtime.device=cpu"]
    keys += ["data.workers=0", f"data.max_pixels={768 * 28 * 28}"]
    config = parse_config([*keys, f"train.global_batch_size={2 * ROWS_PER_RANK}"])
    results = run_ranks(plan_launch(select_device("cpu"), 2, 1), partial(time_ranks, config, steps))

    print(f"\nDP 2, real ranks, {steps} steps of forward and backward passes")
    print("  slowest / mean  estimated  measured  slowest rank's CPU-s per step")
    for name, measured in results.items():
        estimated, timed = (statistics.fmean(imbalance([at[n] for at in step]) for step in measured) for n in (0, 1))
        slowest = statistics.fmean(max(seconds for _, seconds in step) for step in measured)
        print(f"  {name:14}  {estimated:9.3f}  {timed:8.3f}  {slowest:29.3f}")
    costs, seconds = zip(*(at for measured in results.values() for step in measured for at in step), strict=True)
    print(f"  The correlation of a rank's estimate with its time is {statistics.correlation(costs, seconds):.3f}.")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], help="data-parallel sizes to simulate")
    parser.add_argument("--simulated-steps", type=int, default=20, help="of the largest size; smaller ones get more")
    parser.add_argument("--steps", type=int, default=5, help="on the real ranks; 0 leaves them out")
    options = parser.parse_args(argv)

    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        rows = options.simulated_steps * max(options.ranks) * ROWS_PER_RANK
        costs = list(itertools.islice(simulated_costs(Path(scratch, "simulated")), rows))
        print(f"The dearest of {rows:,} rows costs {max(costs) / statistics.median(costs):.1f} times the median.")
        for ranks in options.ranks:
            simulate(costs, ranks)
        if options.steps:
            run_two_ranks(Path(scratch), options.steps)
