"""Photographs, a clip and datasets for the loader's benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from megatron_patch.data.media.image import decode_image
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError

QUESTION = "What is happening in this picture?"
ANSWER = "Two cats are asleep on a pink sofa, and there is a remote control beside each of them."


def draw_photograph(size: tuple[int, int], seed: int) -> Image.Image:
    """Noise at every scale, which JPEG compresses about as well as a photograph."""
    rng = np.random.default_rng(seed)
    levels = np.full((size[1], size[0], 3), 128.0, dtype=np.float32)
    for scale in (1, 2, 4, 16, 64):
        noise = rng.integers(0, 256, (size[1] // scale, size[0] // scale, 3), dtype=np.uint8)
        layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR), dtype=np.float32)
        levels += (layer - 128) * 0.06 * scale**0.5
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def photographs(folder: Path | None, size: tuple[int, int], most: int) -> list[Image.Image]:
    """The folder's largest JPEG files, scaled to `size`. Without a folder, one that is drawn."""
    if folder is None:
        return [draw_photograph(size, seed=0)]
    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not files:
        raise UserError(f"{folder} holds no JPEG file. Give --photographs a folder that does, or leave it out.")
    files.sort(key=lambda path: -path.stat().st_size)
    return [decode_image(path.read_bytes()).resize(size, Image.Resampling.LANCZOS) for path in files[:most]]


def write_clip(path: Path, scene: Image.Image, size: tuple[int, int] = (1280, 720), frames: int = 120) -> Path:
    """H.264 at 30 frames a second that pans across the scene."""
    width, height = size
    pixels = np.asarray(scene)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=width, height=height)
        for number in range(frames):
            top, left = ((room * number) // frames for room in (scene.height - height, scene.width - width))
            frame = av.VideoFrame.from_ndarray(pixels[top : top + height, left : left + width].copy())
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return path


def write_shards(folder: Path, modality: str, paths: Sequence[Path]) -> Path:
    """One exchange about each file, in order."""
    turns = [{"role": "user", "content": f"<{modality}>{QUESTION}"}, {"role": "assistant", "content": ANSWER}]
    rows: list[dict[str, Any]] = [{"messages": turns, f"{modality}s": [str(path.resolve())]} for path in paths]
    folder.mkdir(exist_ok=True)
    (folder / "rows.json").write_text(json.dumps(rows))
    write_dataset([folder / "rows.json"], folder / "shards", workers=0, progress=False)
    return folder / "shards"
