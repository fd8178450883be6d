"""The keys that InternVL adds to the `model` and `data` sections."""

from dataclasses import dataclass

from megatron_patch.config.keys import Count, Fraction, Keys, Limit, key


@dataclass
class InternVLKeys(Keys):
    section = "model"

    drop_path: Fraction | None = key(
        None,
        "InternVL: the chance that a tile skips a branch of the last block, falling linearly to 0 at the first.",
        traits=("random",),
    )
    projector: str | None = key(
        None,
        "InternVL: a .safetensors or .pth file with {0,1,3}.{weight,bias}, as OpenGVLab's mlp1.",
        affects="start",
        traits=("path",),
    )
    image_size: Count | None = key(
        None,
        "InternVL: a tile's side, a multiple of 28. The position table is resized once, bicubically.",
        affects="start",
        traits=("published",),
    )
    select_layer: int | None = key(
        None,
        "InternVL: indexes the embeddings and then each block's output, as in Python.",
        affects="start",
        traits=("published",),
    )

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        return f"{name} applies only to InternVL, and not to {user}. Remove the key."


@dataclass
class TileKeys(Keys):
    """One that is unset has the checkpoint's setting."""

    section = "data"

    min_tiles: Limit | None = key(
        None, "InternVL: the fewest tiles of an image. Above 1, it turns tiling on.", affects="rows"
    )
    thumbnail: bool | None = key(
        None,
        "InternVL: adds the whole image after two or more tiles. It does not count against data.max_tiles.",
        affects="rows",
    )
    pad_to_square: bool | None = key(
        None,
        "InternVL: centres frames and untiled images on a square of the mean colour, unless they are augmented.",
        affects="rows",
    )
    normalize: str | None = key(None, "InternVL: `imagenet`, `clip` or `siglip`.", affects="rows")
    augment: bool | None = key(
        None,
        "InternVL: sends each tile or frame through JPEG, at a quality from 75 to 100. Off by default.",
        affects="rows",
        traits=("random",),
    )
    conversation_style: str | None = key(
        None, "InternVL: `Hermes-2`, `internlm2-chat`, `phi3-chat` or `internvl2_5`.", affects="rows"
    )
    video_min_frames: Limit | None = key(None, "InternVL: the fewest frames of a video.", affects="rows")

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        return f"{name} cannot be used: it is for InternVL, and not for {user}. Remove it."
