"""The estimate beside the figures that others have published. examples/planning/README.md explains each row."""

import json
import statistics

import pytest

from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.planning.memory import GIB, ModelMemory
from megatron_patch.planning.sizes import Sizes
from tests.support import ROOT

CARD = 78.5 * GIB  #: what a card of 80 GB has free
MICRO_BATCHES = 8
#: By name: a released config, and the sizes that differ from it.
MODELS = {
    "7B": ("Qwen2.5-VL-7B-Instruct", {}, {}),
    "8B": (
        "Qwen3-VL-4B-Instruct",
        {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
        {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
    ),
    "30B": ("Qwen3-VL-30B-A3B-Instruct", {}, {}),
    "235B": ("Qwen3-VL-235B-A22B", {}, {}),
}
SWIFT = "model.freeze=[tower,projector] train.recompute=full parallel.sequence=true parallel.vision=data"
TP2, LORA, KEPT = f"{SWIFT} parallel.tensor=2", "lora.rank=8", "train.recompute=none train.recompute_tower=none"
STAGES = "parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.stage_layers=[6,8,6,8]"
#: By row: the model, the GPUs, a row's tokens, and our nearest keys.
RUNS = {
    1: ("7B", 2, 2048, TP2),
    2: ("7B", 2, 2048, f"{SWIFT} {LORA}"),
    3: ("8B", 2, 2048, TP2),
    4: ("8B", 2, 2048, f"{TP2} {LORA}"),
    5: ("7B", 4, 8192, f"{TP2} train.micro_batch_size=2"),
    6: ("7B", 2, 8192, TP2),
    7: ("7B", 4, 8192, f"{SWIFT} parallel.tensor=4"),
    8: ("235B", 8, 2048, f"{TP2} parallel.expert=8 {LORA} lora.targets=[decoder,experts]"),
    9: ("30B", 8, 4096, f"{TP2} parallel.expert=8"),
    10: (
        "7B",
        8,
        3800,
        f"parallel.tensor=4 parallel.vision=tensor {STAGES} train.recompute=full train.recompute_tower=14",
    ),
    11: ("7B", 8, 110, KEPT),
    12: ("30B", 16, 520, f"parallel.pipeline=2 parallel.stage_layers=[24,24] parallel.expert=8 {KEPT}"),
}
BETWEEN_STEPS_MIB = {11: 61_017, 12: 39_007}


@pytest.fixture(scope="module")
def peaks(fixtures, tmp_path_factory):
    """By row: the estimate for each place in the pipeline."""
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, (released, text, vision) in MODELS.items():
        config = json.loads((fixtures / "models" / released / "config.json").read_text())
        config.get("text_config", config).update(text)
        config["vision_config"].update(vision)
        config["tie_word_embeddings"] = False
        (folders[name] / "config.json").write_text(json.dumps(config))
    return {row: estimate(folders[name], *rest) for row, (name, *rest) in RUNS.items()}


def estimate(folder, gpus, length, keys):
    settings = f"model.init=random data.seq_length={length} train.global_batch_size=64 {keys}"
    config = parse_config([f"model.path={folder}", *settings.split()])
    source = open_start(config)
    layout = plan_layout(config, source.architecture, "cuda", gpus)
    model = ModelMemory(source, plan_tuning(source, config))
    sizes = Sizes.dearest(source.architecture.tower, length, config.train.micro_batch_size or 1)
    ranks = [model.rank(layout, rank, CARD) for rank in range(layout.pipeline)]
    return [rank.peak(sizes, rank.recomputed(sizes, MICRO_BATCHES), MICRO_BATCHES) for rank in ranks]


def between_steps(places):
    return statistics.mean(peak.weights + peak.gradients + peak.optimizer for peak in places)


def test_every_run_that_ran_is_said_to_fit(peaks):
    assert [row for row, places in peaks.items() if not all(peak.fits for peak in places)] == []


@pytest.mark.parametrize("row", BETWEEN_STEPS_MIB)
def test_what_stays_between_steps_is_within_5_percent(peaks, row):
    assert between_steps(peaks[row]) / 2**20 == pytest.approx(BETWEEN_STEPS_MIB[row], rel=0.05)


def test_the_readme_has_todays_estimates(peaks):
    lines = (ROOT / "examples/planning/README.md").read_text().splitlines()
    for row, places in peaks.items():
        sizes = between_steps(places), statistics.mean(peak.tensors for peak in places), max(p.needed for p in places)
        cells = " | ".join(f"{size / GIB:.1f}" for size in sizes)
        assert any(line.startswith(f"| {row} |") and f"| {cells} |" in line for line in lines), (row, cells)
