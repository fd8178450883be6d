"""A decoder whose visual tokens take their embeddings from a tower."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.decoder import Decoder
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.tower import Frames, Tower
from megatron_patch.runtime.groups import Groups


class VisionLanguageModel(Decoder):
    """One pipeline stage. The tower lives on the first."""

    def __init__(self, shape: DecoderShape, groups: Groups, chunk: int, build_tower: Callable[[], Tower]) -> None:
        super().__init__(shape, groups, chunk)
        if self.pre_process:
            self.tower = build_tower().to(groups.device)
            self.tower.mark_replicas()
            # Megatron buckets parameters in their modules' order, and overlaps best if that is their order of use.
            for name in [name for name in self._modules if name not in ("embedding", "tower")]:
                self._modules[name] = self._modules.pop(name)

    def forward(self, share: RankShare, media: list[Frames]) -> Tensor:
        """Hidden states for the next stage or, on the last, each labelled token's loss."""
        embeddings = None
        if self.pre_process:
            embeddings = self.embed(share.tokens)
            if any(frames.grids for frames in media) or self._tower_must_run():
                features = self.tower(media).index_select(0, share.feature_rows)
                embeddings = embeddings.index_copy(0, share.visual, features)
        hidden = self.transform(embeddings, share)
        return self.token_losses(hidden, share) if self.post_process else hidden

    def _tower_must_run(self) -> bool:
        # Overlapped communication starts from hooks on each parameter, which must fire on every rank alike.
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.tower.parameters())
        return trains and self.groups.layout.overlap
