"""Photographs, a clip and datasets for the loader's benchmarks."""

import io
import itertools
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

JPEG_QUALITY = 90
QUESTION = "What is happening in this picture?"
ANSWER = "Two cats are asleep on a pink sofa, and there is a remote control beside each of them."


def most_detailed(folder: Path) -> Path:
    """The photograph whose pixels compress least."""

    def bytes_per_pixel(path: Path) -> float:
        picture, file = decode_image(path.read_bytes()), io.BytesIO()
        picture.save(file, "JPEG", quality=JPEG_QUALITY)
        return file.tell() / (picture.width * picture.height)

    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not files:
        raise UserError(f"{folder} holds no JPEG file. Give --photographs a folder that does.")
    return max(files, key=bytes_per_pixel)


def tiled(photograph: Path, size: tuple[int, int]) -> Image.Image:
    """Repeated to fill `size`. Enlarging it would leave a smooth picture, which decodes far faster than a real one."""
    tile, canvas = decode_image(photograph.read_bytes()), Image.new("RGB", size)
    for corner in itertools.product(range(0, size[0], tile.width), range(0, size[1], tile.height)):
        canvas.paste(tile, corner)
    return canvas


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
