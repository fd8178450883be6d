"""A decoder whose visual tokens take their embeddings from a tower."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.decoder import Decoder
from megatron_patch.models.common.riders import dismount, mount
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.tower import Frames, Tower
from megatron_patch.runtime.groups import Groups


class VisionLanguageModel(Decoder):
    """One pipeline stage. The tower lives on the first."""

    def __init__(self, shape: DecoderShape, groups: Groups, chunk: int, build_tower: Callable[[], Tower]) -> None:
        super().__init__(shape, groups, chunk)
        if self.pre_process:
            self.add_tower(build_tower().to(groups.device))
            self.tower.mark_replicas()

    def forward(
        self,
        share: RankShare,
        media: list[Frames],
        finish: Callable[[Tensor, Tensor, Tensor], Any] | None = None,
        carry_features: bool = True,
    ) -> Any:
        """A tensor for the next stage or, on the last, each labelled token's loss.

        With `finish`, the last stage returns `finish(those losses, hidden, features)`. `hidden` follows `share.tokens`,
        after the final norm; `features` is the tower's output, or has no rows without `carry_features`. Both are whole
        on every tensor-parallel rank, and all of these must compute the same from them.
        """
        carried_rows = share.feature_count if finish and carry_features else 0
        if self.pre_process:
            embeddings, additions, features = self._embed_with_media(share, media)
            hidden, features = self.transform(embeddings, share, additions), features[:carried_rows]
        else:
            received = self.decoder.input_tensor
            features = received.new_zeros(0, self.shape.hidden)
            if carried_rows:
                received, features = dismount(received, carried_rows)
                self.set_input_tensor([received])
            hidden = self.transform(None, share)
        if not self.post_process:
            return mount(hidden, features) if carried_rows else hidden
        whole = self.whole(hidden)
        losses = self._losses(whole, share)
        return finish(losses, whole, features) if finish else losses

    def _embed_with_media(self, share: RankShare, media: list[Frames]) -> tuple[Tensor, list[Tensor], Tensor]:
        """The first layer's input, what the first layers add to their outputs, and the tower's features."""
        embeddings = self.embed(share.tokens)
        if not any(frames.grids for frames in media) and not self._tower_must_run():
            return embeddings, [], embeddings.new_zeros(0, self.shape.hidden)
        features = self.tower(media)
        own, *deeper = features.index_select(0, share.feature_rows).split(self.shape.hidden, dim=1)
        additions = [torch.zeros_like(embeddings).index_copy(0, share.visual, part) for part in deeper if len(part)]
        return embeddings.index_copy(0, share.visual, own), additions, features[:, : self.shape.hidden]

    def _tower_must_run(self) -> bool:
        # Overlapped communication starts from hooks on each parameter, which must fire on every rank alike.
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.tower.parameters())
        return trains and self.groups.layout.overlap
