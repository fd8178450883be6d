"""An image for the region captioner: the regions drawn for this pass, after any jitter, and their texts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from megatron_patch.config.schema import Config
from megatron_patch.data.media.pixels import to_pillow
from megatron_patch.data.record import Record
from megatron_patch.inspection.views import SHAPES_SHOWN, Figure, RowView, Shape, TextRun, as_jpeg, resizing, shares
from megatron_patch.models.locate import Location
from megatron_patch.region_data.records import regions_of
from megatron_patch.regions.config import caption_room, read_config, read_tokenizer
from megatron_patch.regions.encoder import RegionEncoder, RegionSample, ShownRegion
from megatron_patch.regions.keys import RegionsConfig


@dataclass(frozen=True)
class RegionViewer:
    encoder: RegionEncoder
    has_media_tokens: ClassVar[bool] = False
    split_samples: ClassVar[str] = "take several rows"
    counted: ClassVar[Mapping[str, str]] = {
        "regions": "regions shown",
        "boxes_clipped": "boxes clipped by the crop",
        "boxes_dropped": "boxes outside the crop",
        "captions_cut": "texts cut to regions.max_tokens or to the context",
    }

    @classmethod
    def open(cls, location: Location, config: Config, training: bool) -> Self:
        model = read_config(location.files)
        tokenizer = read_tokenizer(location.files, model.text_config)
        keys = replace(RegionsConfig.of(config), max_tokens=caption_room(model, config))
        return cls(RegionEncoder(tokenizer, model.image_size, keys, training=training))

    @staticmethod
    def tokens(piece: RegionSample) -> tuple[int, int]:
        return 0, piece.length

    def row(self, piece: RegionSample, record: Record, members: Mapping[str, bytes]) -> RowView:
        view, pixels = piece.view, self.encoder.add_pixels(piece, members).pixels
        assert pixels is not None
        picture = to_pillow(pixels)
        caption = resizing(view.source, view.resized)
        if view.flipped:
            caption += ", flipped"
        if view.size != view.resized:
            caption += f", cropped to {picture.width}\u00d7{picture.height}"
        shapes = [Shape(shares(each.box, *picture.size), _label(each)) for each in piece.regions]
        runs: list[TextRun] = []
        for number, region in enumerate(piece.regions[:SHAPES_SHOWN], 1):
            heading = f"\n{number}. " if runs else f"{number}. "
            runs += [TextRun(heading, 0, False, "text"), *self._runs(region)]
        regions = f"{len(piece.regions)} of {len(regions_of(record).regions)} regions for {piece.task}"
        return RowView(
            f"{regions}, {piece.length:,} tokens trained", runs, [Figure([as_jpeg(picture)], caption, shapes)]
        )

    def _runs(self, region: ShownRegion) -> list[TextRun]:
        decode = self.encoder.tokenizer.decode
        parts = {"text": region.ids} if region.cut else {"text": region.ids[:-1], "control": region.ids[-1:]}
        return [
            TextRun(decode(own, clean_up_tokenization_spaces=False), len(own), True, kind)
            for kind, own in parts.items()
        ]


def _label(region: ShownRegion) -> str:
    label = f"{region.phrase} (clipped)" if region.clipped else region.phrase
    return f"{label} (cut)" if region.cut else label
