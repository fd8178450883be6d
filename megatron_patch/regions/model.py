"""The region captioner on Megatron-Core: a decoder whose sequences start with their regions' prefixes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as sum_gradient_over
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_patch.models.common.attention import to_device
from megatron_patch.models.common.decoder import Decoder
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.stack import DTYPES, adopt_norms
from megatron_patch.regions.config import CaptionerArchitecture, CaptionerConfig
from megatron_patch.regions.front import Front
from megatron_patch.runtime.groups import Groups

RECOMPUTED_REGIONS = 4  #: at a time


@dataclass(frozen=True)
class Prompts:
    """A micro-batch's images and regions, on the CPU."""

    sizes: list[tuple[int, int]]  #: each picture's height and width within its square
    digests: list[bytes]  #: of each image's pixels, if encodings are cached
    image_of: Tensor  #: [regions]
    boxes: Tensor  #: [regions, 4]
    tasks: Tensor  #: [regions]


class SharedFront(Front):
    """Whole on every tensor-parallel rank. The ranks share out the images, and then the regions."""

    recomputed = 0  #: with any number, the next micro-batch recomputes its mixer

    def __init__(self, config: CaptionerConfig, groups: Groups, cached_images: int) -> None:
        super().__init__(config, groups.device)
        self.groups, self.cached_images = groups, cached_images
        self._dtype = DTYPES[groups.layout.precision]
        self._cache: dict[bytes, Tensor] = {}
        self.to(groups.device, self._dtype)
        adopt_norms(self)
        self.sam.shared_image_embedding.float()  # bf16 would round a coordinate by up to two pixels
        self.sam.prompt_encoder.shared_embedding.float()
        parameter: Any
        for parameter in self.parameters():
            parameter.sum_gradients_across_tp_domain = True  # each rank saw other images and regions

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Megatron waits for a module's own updated weights when it is called. SAM reads some without a call."""
        return super().parameters()

    def forward(self, images: Tensor | None, prompts: Prompts) -> Tensor:
        """Every region's prefixes, end to end: [tokens, hidden], whole on every rank."""
        config, regions = self.settings, len(prompts.boxes)
        shape = (config.heads, self.design.prefix_length, config.text_config.hidden_size)
        mine = self._share(regions)
        # The backward pass must reach a rank without regions, and overlapped communication starts from a hook on every
        # weight. Made first, these zeros are the last to get their gradient, so all ranks fire the hooks in one order.
        touched = () if mine and not self.groups.layout.overlap else self.parameters()
        zero = sum(_zero_from(weight).to(self._dtype) for weight in touched if weight.requires_grad)
        prefixes = self._zeros(0, *shape)
        if images is not None:
            features = self._features(images, prompts)
            prefixes = self._own_prefixes(features, prompts, mine) if mine else prefixes + _zero_from(features)
        return self._join(prefixes + zero, mine, regions).flatten(0, 2)

    def _features(self, images: Tensor, prompts: Prompts) -> Tensor:
        if mine := self._share(len(images)):
            features = self.run_neck(self._encode(images, prompts, mine))
        else:
            sizes = self.settings.sam_config.prompt_encoder_config
            features = self._zeros(0, sizes.hidden_size, sizes.image_embedding_size, sizes.image_embedding_size)
            features.requires_grad_(any(weight.requires_grad for weight in self.encoding_parameters()))
        # Each rank will get back the gradient from its own regions only.
        return sum_gradient_over(self._join(features, mine, len(images)), self.groups.megatron.tp)

    def _encode(self, images: Tensor, prompts: Prompts, mine: range) -> Tensor:
        def run(start: int, stop: int) -> Tensor:
            return self.run_backbone(self.normalise(images[start:stop], prompts.sizes[start:stop]))

        if not self.cached_images:
            return run(mine.start, mine.stop)
        encodings = []
        for image in mine:  # one at a time, so that the values do not depend on what was cached
            digest = prompts.digests[image]
            encodings.append(self._cache[digest] if digest in self._cache else run(image, image + 1))
            if len(self._cache) < self.cached_images:
                self._cache[digest] = encodings[-1]
        return torch.cat(encodings)

    def _own_prefixes(self, features: Tensor, prompts: Prompts, mine: range) -> Tensor:
        columns = (prompts.image_of, prompts.boxes, prompts.tasks)
        own = [to_device(column[mine.start : mine.stop], self.groups.device) for column in columns]
        if not self.recomputed:
            return self.prefixes(features, *own)
        chunks = zip(*(column.split(RECOMPUTED_REGIONS) for column in own), strict=True)
        return torch.cat([checkpoint(self.prefixes, features, *chunk, use_reentrant=False) for chunk in chunks])

    def _share(self, count: int) -> range:
        ranks = self.groups.megatron.tp
        return range(count * ranks.rank() // ranks.size(), count * (ranks.rank() + 1) // ranks.size())

    def _join(self, own: Tensor, mine: range, count: int) -> Tensor:
        if self.groups.layout.tensor == 1 or not count:
            return own
        before, after = (self._zeros(rows, *own.shape[1:]) for rows in (mine.start, count - mine.stop))
        return sum_over(torch.cat([before, own, after]), self.groups.megatron.tp)

    def _zeros(self, *shape: Any) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self.groups.device)


def _zero_from(tensor: Tensor) -> Tensor:
    """Exactly 0, but part of the tensor's graph."""
    return tensor[:0].sum()


class RegionCaptioner(Decoder):
    """One pipeline stage. The front lives on the first, as its tower."""

    def __init__(self, architecture: CaptionerArchitecture, groups: Groups, chunk: int, cached_images: int) -> None:
        super().__init__(architecture.decoder, groups, chunk)
        if self.pre_process:
            self.add_tower(SharedFront(architecture.config, groups, cached_images))

    def forward(self, share: RankShare, images: Tensor | None, prompts: Prompts) -> Tensor:
        """Hidden states for the next stage or, on the last, each labelled token's loss."""
        embeddings = None
        if self.pre_process:
            embeddings = self.embed(share.tokens).index_copy(0, share.visual, self.tower(images, prompts))
        hidden = self.transform(embeddings, share)
        return self.token_losses(hidden, share) if self.post_process else hidden
