"""Samples per CPU-second of the loader, against transformers' processor in a torch DataLoader.

Both sides turn media files and one exchange each into batches, and the CPU time of all their processes counts. The peer
is spared the labels and the positions. The floor only decodes: a JPEG at full size, or the wanted frames of a video.
"""

import argparse
import os
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoProcessor
from transformers.video_utils import load_video

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.video import check_video, decode_frames
from megatron_patch.data.record import VideoEntry
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.models.locate import locate
from megatron_patch.tasks.chat.encoder import open_loader
from megatron_patch.tasks.chat.samples import Batch
from toolkits.benchmarks import media
from toolkits.benchmarks.measure import cpu_seconds, describe_machine, print_comparison, run_in_turn

SAMPLES_BY_SIZE = {(800, 533): 80, (1600, 1200): 24, (4032, 3024): 8}
CLIPS = 2
BATCH_SIZES = {"image": 4, "video": 1}
MAX_PIXELS = {"image": 1280 * 28 * 28, "video": 768 * 28 * 28}
PEER, FLOOR = "transformers", "decoding alone"


class Contest:
    def __init__(self, model: Path, workers: int, runs: int) -> None:
        self._workers, self._runs = workers, runs
        self._processor = AutoProcessor.from_pretrained(model)
        budgets: dict[str, Any] = {"max_pixels": MAX_PIXELS["image"], "video_max_pixels": MAX_PIXELS["video"]}
        self._configs = {
            decode: DataConfig(shuffle=False, seq_length=32768, workers=workers, decode=decode, **budgets)
            for decode in ("exact", "fast")
        }
        location = locate(str(model), weights=False)
        self._inputs = {name: location.family.inputs(location.files, each) for name, each in self._configs.items()}

    def run(self, title: str, folder: Path, modality: str, paths: list[Path]) -> dict[str, float]:
        """Checks that all compute the same, times them, and returns each one's speed over the peer's."""
        shards, size = media.write_shards(folder, modality, paths), BATCH_SIZES[modality]
        loaders: dict[str, Iterable[Any]] = {
            name: open_loader(shards, self._inputs[name], config, split="train", batch_size=size, repeat=False)
            for name, config in self._configs.items()
            if modality == "image" or name == "exact"
        }
        first = {name: next(iter(loader)) for name, loader in loaders.items()}
        peer = partial(DataLoader, batch_size=size, num_workers=self._workers, collate_fn=partial(self._peer, modality))
        found, (expected,) = first["exact"].to_transformers(), peer(paths[:size])
        for key, value in expected.items():
            torch.testing.assert_close(found[key], value, rtol=0, atol=1e-6)  # a level is 0.015
        if "fast" in first:
            title += f"; fast is off by {_error(first['fast'], first['exact'])}"

        loaders[PEER] = peer(paths)
        contenders: dict[str, Callable[[], object]] = {name: partial(deque, each, 0) for name, each in loaders.items()}
        contenders[FLOOR] = self._floor(modality, paths)
        timings = run_in_turn(contenders, self._runs, clock=cpu_seconds, warm_ups=0)  # the checks have warmed them up
        print_comparison(title, timings, peer=PEER, floor=FLOOR, work=len(paths), unit="samples/CPU-s")
        return {name: timings[PEER].median / timing.median for name, timing in timings.items() if name != PEER}

    def _peer(self, modality: str, paths: list[Path]) -> dict[str, torch.Tensor]:
        processor = self._processor
        turns = [
            {"role": "user", "content": [{"type": modality}, {"type": "text", "text": media.QUESTION}]},
            {"role": "assistant", "content": media.ANSWER},
        ]
        text = processor.apply_chat_template([turns] * len(paths), tokenize=False)
        part = getattr(processor, f"{modality}_processor")
        size = {"shortest_edge": part.size["shortest_edge"], "longest_edge": MAX_PIXELS[modality]}
        if modality == "image":
            given: dict[str, Any] = {"images": [Image.open(path) for path in paths]}
        else:

            def sample(metadata: Any, **_: Any) -> list[int]:
                return part.sample_frames(metadata, fps=2).tolist()

            loaded = [load_video(str(path), backend="pyav", sample_indices_fn=sample) for path in paths]
            videos, metadata = map(list, zip(*loaded, strict=True))
            given = {"videos": videos, "video_metadata": metadata, "cap_pixels_per_frame": False}
        return dict(processor(text=text, size=size, padding=True, return_tensors="pt", **given))

    def _floor(self, modality: str, paths: list[Path]) -> Callable[[], object]:
        files = [path.read_bytes() for path in paths]
        if modality == "image":
            width, height = Image.open(paths[0]).size
            pixels = bytearray(3 * width * height)
            return lambda: [simplejpeg.decode_jpeg(data, buffer=pixels) for data in files]
        info = check_video(files[0])
        entry = VideoEntry(("clip",), True, info.width, info.height, info.frames, info.fps)
        (visual,) = next(self._inputs["exact"].media_plans([entry]))
        return lambda: [deque(decode_frames(data, visual.frame_indices, info.frames), 0) for data in files]


def _error(fast: Batch, exact: Batch) -> str:
    levels = (fast.imgs.float() - exact.imgs).abs()
    if not fast.text.equal(exact.text) or levels.mean() >= 1:
        raise SystemExit(f"Fast decoding changed the tokens, or is off by {levels.mean():.2f} levels on average.")
    return f"{levels.mean():.2f} levels on average and {levels.max():.0f} at most"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a checkpoint folder, with or without weights; default: a tiny one")
    parser.add_argument(
        "--photographs",
        type=Path,
        default=os.environ.get("MEGATRON_PATCH_FIXTURES"),
        help="a folder, whose most detailed JPEG is tiled to each size; default: $MEGATRON_PATCH_FIXTURES",
    )
    parser.add_argument("--video", type=Path, help="a video file; default: 4 s of 720p H.264 that pan over a picture")
    parser.add_argument("--workers", type=int, default=0, help="on each side")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args(argv)
    if options.photographs is None:
        parser.error("give --photographs a folder with a real photograph")
    photograph = media.most_detailed(options.photographs)

    print(describe_machine() + "; our workers keep the memory that they free" * bool(options.workers))
    # FFmpeg starts a thread for each core that it may use, and transformers has no setting for it.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-max(options.workers, 1) :])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        contest = Contest(options.model or write_tiny_model(scratch / "model"), options.workers, options.runs)
        speeds = []
        for size, samples in SAMPLES_BY_SIZE.items():
            folder = scratch / "{}x{}".format(*size)
            folder.mkdir()
            path = folder / "tiled.jpg"
            media.tiled(photograph, size).save(path, quality=media.JPEG_QUALITY)
            title = f"{photograph.name} tiled to {folder.name}, {path.stat().st_size / 1000:,.0f} kB"
            speeds.append(contest.run(title, folder, "image", [path] * samples))
        means = [f"{name} {statistics.geometric_mean(each[name] for each in speeds):.2f}x" for name in speeds[0]]
        print(f"\nGeometric mean of the speeds over the peer's: {', '.join(means)}")

        clip = options.video or media.write_clip(scratch / "clip.mp4", media.tiled(photograph, (1920, 1080)))
        contest.run(f"{clip.name}, {clip.stat().st_size / 1000:,.0f} kB", scratch / "video", "video", [clip] * CLIPS)
