"""The demo of region captioning: drawn scenes, a tiny SAM and language model, and a user's commands."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, GPT2Config, GPT2Tokenizer, SamConfig, SamImageProcessor, SamModel

from megatron_patch.demo.shapes import COLOURS, CORNERS
from megatron_patch.demo.steps import Demo

SIDE = 64
SHAPES = ("square", "ring", "triangle")
SHAPES_PER_SCENE = 3


@dataclass(frozen=True)
class Shape:
    box: tuple[int, int, int, int]
    phrase: str
    mask: np.ndarray  #: bool [SIDE, SIDE]


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    shapes: list[Shape]


def draw_scenes(count: int, seed: int) -> list[Scene]:
    rng = random.Random(seed)
    return [_draw_scene(rng) for _ in range(count)]


def write_scenes(folder: Path, name: str, scenes: list[Scene]) -> Path:
    """Writes `name.jsonl` and a picture for each row."""
    (folder / name).mkdir(parents=True)
    rows = []
    for number, scene in enumerate(scenes):
        scene.image.save(folder / (image := f"{name}/{number:04}.png"))
        regions = [{"box": shape.box, "phrase": shape.phrase} for shape in scene.shapes]
        rows.append(json.dumps({"id": number, "image": image, "regions": regions}) + "\n")
    (path := folder / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")
    return path


def _draw_scene(rng: random.Random) -> Scene:
    image, half, shapes = Image.new("RGB", (SIDE, SIDE), (rng.randint(10, 40),) * 3), SIDE // 2, []
    corners, colours = (rng.sample(list(choices), SHAPES_PER_SCENE) for choices in (CORNERS, COLOURS))
    for corner, colour in zip(corners, colours, strict=True):
        size, kind = rng.randint(22, 30), rng.choice(SHAPES)
        left, top = (half * place + rng.randint(0, half - size) for place in CORNERS[corner])
        mask = _outline(kind, left, top, left + size - 1, top + size - 1)
        image.paste(tuple(level + rng.randint(-15, 15) for level in COLOURS[colour]), mask=mask)
        shapes.append(Shape((left, top, left + size, top + size), f"{colour} {kind}", np.array(mask)))
    return Scene(image, shapes)


def _outline(kind: str, left: int, top: int, right: int, bottom: int) -> Image.Image:
    canvas = ImageDraw.Draw(mask := Image.new("1", (SIDE, SIDE)))
    if kind == "square":
        canvas.rectangle((left, top, right, bottom), fill=1)
    elif kind == "ring":
        canvas.ellipse((left, top, right, bottom), outline=1, width=4)
    else:
        canvas.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=1)
    return mask


PATCH = 8
LEARNING_RATE, SCENES_PER_STEP = 3e-3, 8


def write_language_model(folder: Path, corpus: Iterable[str], config_class: Any = GPT2Config, **keys: Any) -> Path:
    """Random, with a tokenizer that has the bytes and the words of `corpus`."""
    tokenizer = GPT2Tokenizer().train_new_from_iterator([list(corpus)], vocab_size=1000, show_progress=False)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    # Narrow layers want larger weights.
    config = config_class(vocab_size=len(tokenizer), initializer_range=0.15, **ends, **(sizes | keys))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_sam(side: int, width: int, encoder_layers: int, seed: int = 0) -> Any:
    grid = {"image_size": side, "patch_size": PATCH}
    stack = {"hidden_size": width, "mlp_dim": 2 * width, "num_attention_heads": 2}
    windows = {"window_size": 3, "global_attn_indexes": [encoder_layers - 1]}
    outputs = {"output_channels": width, "num_pos_feats": width // 2}
    config = SamConfig(
        vision_config={**grid, **stack, **windows, **outputs, "num_hidden_layers": encoder_layers},
        prompt_encoder_config={**grid, "hidden_size": width},
        mask_decoder_config={
            **stack,
            "num_hidden_layers": 1,
            "attention_downsample_rate": 1,
            "iou_head_hidden_dim": width,
        },
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        sam = SamModel(config)
        # transformers' own values only wait to be overwritten: some have a spread of 1e-10.
        for module in sam.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        sam.shared_image_embedding.positional_embedding.normal_(std=0.7).requires_grad_(False)
        # Small labels leave the positions in a prompt visible, and a neck without blur keeps each patch's colour.
        for label in (*sam.prompt_encoder.point_embed, sam.prompt_encoder.no_mask_embed):
            label.weight.mul_(0.1)
        torch.nn.init.dirac_(sam.vision_encoder.neck.conv2.weight)
    return sam


def write_sam(sam: Any, folder: Path) -> Path:
    sam.save_pretrained(folder)
    _processor(sam).save_pretrained(folder)
    return folder


def teach_masks(sam: Any, scenes: list[Scene], steps: int, seed: int = 0) -> None:
    """All three masks learn the prompted shape, and the scores learn the masks' IoU.

    Masks alone would teach the encoder to forget colours. So, like the real one, it also learns to restore its input.
    """
    pixels = _processor(sam)([scene.image for scene in scenes], return_tensors="pt")["pixel_values"]
    boxes = torch.tensor([[shape.box for shape in scene.shapes] for scene in scenes], dtype=torch.float32)
    masks = torch.from_numpy(np.array([[shape.mask for shape in scene.shapes] for scene in scenes]))
    generator = torch.Generator().manual_seed(seed)
    to_colours = 0.1 * torch.randn(3, sam.config.vision_config.output_channels, 1, 1, generator=generator)
    weights = [weight for weight in sam.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 10, 1, 3 * (1 - step / steps))
        chosen = torch.randint(len(scenes), (SCENES_PER_STEP,), generator=generator)
        features = sam.vision_encoder(pixels[chosen]).last_hidden_state
        restoring = F.mse_loss(F.conv2d(features, to_colours), F.avg_pool2d(pixels[chosen], PATCH))
        output = sam(image_embeddings=features, input_boxes=boxes[chosen])
        wanted = F.adaptive_avg_pool2d(masks[chosen].float(), output.pred_masks.shape[-1])[:, :, None]
        found, true = output.pred_masks > 0, wanted > 0.5
        iou = (found & true).sum((3, 4)) / (found | true).sum((3, 4)).clamp(min=1)
        loss = F.binary_cross_entropy_with_logits(output.pred_masks, wanted.expand_as(found))
        (loss + 0.1 * (restoring + F.mse_loss(output.iou_scores, iou))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _processor(sam: Any) -> Any:
    side = sam.config.vision_config.image_size
    return SamImageProcessor(size={"longest_edge": side}, pad_size={"height": side, "width": side})


TRAINING_SCENES, HELD_OUT_SCENES = 2000, 100
SAM_WIDTH, SAM_STEPS = 48, 500
SETTINGS = (
    "model.unfreeze=[language_model]",  # it is random, where a real one would stay frozen
    "regions.mixer_layers=1",
    "regions.task_tokens=1",
    "train.steps=600",
    "train.global_batch_size=16",
    "train.micro_batch_size=8",
    "optimizer.lr=3e-3",
    "data.workers=0",
)


def run_demo(out: Path | None) -> None:
    demo = Demo(out)
    out = demo.out

    print(f"Drawing {TRAINING_SCENES} training and {HELD_OUT_SCENES} held-out scenes, each with three shapes.")
    scenes = draw_scenes(TRAINING_SCENES, seed=0)
    training = write_scenes(out / "data", "train", scenes)
    held_out = write_scenes(out / "data", "held_out", draw_scenes(HELD_OUT_SCENES, seed=1))
    print("Teaching a tiny SAM to segment them. It sees no words, and stays frozen from here on.", flush=True)
    torch.set_num_threads(1)  # its tensors are too small to share out
    teach_masks(sam := tiny_sam(SIDE, SAM_WIDTH, encoder_layers=1), scenes, SAM_STEPS)
    phrases = [shape.phrase for scene in scenes for shape in scene.shapes]
    language = write_language_model(out / "language", phrases)

    parts = (f"model.vision={write_sam(sam, out / 'sam')}", f"model.language={language}")
    demo.run("shard", training, "--out", out / "shards", "--val-fraction", "0.02")
    demo.train(*parts, f"data.path={out / 'shards'}", *SETTINGS)
    captions = _caption(demo, "run", held_out, out / "captions")
    for text, truth in captions[:6]:
        print(f"  {text:<16} (truth: {truth})")

    print("\nThe control trains in the same way, but each scene's boxes and phrases come with the next scene's image.")
    mismatched = [
        Scene(other.image, scene.shapes) for scene, other in zip(scenes, scenes[1:] + scenes[:1], strict=True)
    ]
    shuffled = write_scenes(out / "data", "shuffled", mismatched)
    demo.train(*parts, f"data.path={shuffled}", "data.val_fraction=0.02", *SETTINGS, folder="control")
    control = _caption(demo, "control", held_out, out / "control_captions")
    demo.report(_accuracy(captions), _accuracy(control), "Trained with the images shuffled", regions=len(captions))


def _caption(demo: Demo, run: str, scenes: Path, out: Path) -> list[tuple[str, str]]:
    """Each region's caption, and the true one."""
    demo.run("caption", demo.out / run / "hf", scenes, "--out", out, "--pictures", "4")
    (results,) = out.glob("infer-*.json")
    return [(entry["caption"], entry["references"][0]) for entry in json.loads(results.read_bytes())]


def _accuracy(captions: list[tuple[str, str]]) -> float:
    return sum(text == truth for text, truth in captions) / len(captions)
