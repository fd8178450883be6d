"""The one Megatron decoder: embedding, layers and head, for one pipeline stage.

A pipeline stage back-propagates through one tensor only, and the same is true of a recomputed layer. Features that
reached either in another way would silently get no gradient, so they travel as extra rows below the hidden states.
From top to bottom that tensor holds: the hidden states; one block of the same size for each of the next layers to add
to its output (DeepStack); and the rows that are carried to the last stage.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.attention import AttentionPlan, Rotary
from megatron_patch.models.common.head import LossHead
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.stack import DTYPES, stack_config, stack_spec
from megatron_patch.models.common.tower import Frames, Tower
from megatron_patch.runtime.groups import Groups
from megatron_patch.runtime.layout import Layout, stage_ranges


class Decoder(LanguageModule):
    """Has GPTModel's module names without building on it: that class is deprecated, and owns its forward pass."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, shape: DecoderShape, groups: Groups, chunk: int) -> None:
        """`chunk` counts this rank's virtual stages."""
        layout, megatron = groups.layout, groups.megatron
        super().__init__(stack_config(shape, layout, **_pipeline_settings(layout)), megatron)
        self.shape, self.groups = shape, groups
        stage = chunk * layout.pipeline + megatron.pp.rank()
        self.pre_process, self.post_process = stage == 0, stage == len(layout.stage_layers) - 1
        self.vp_stage = chunk if layout.virtual_pipeline > 1 else None
        self.share_embeddings_and_output_weights = shape.tied
        if self.pre_process:
            # Its gradient goes straight into the rows that were looked up, with or without Apex.
            fused = stack_config(shape, layout, gradient_accumulation_fusion=True)
            self.embedding = LanguageModelEmbedding(
                fused,
                shape.padded_vocab,
                shape.learned_positions,
                "learned_absolute" if shape.learned_positions else "none",
                scatter_to_sequence_parallel=False,
                tp_group=megatron.tp,
            ).to(groups.device, self.config.params_dtype)
        held = stage_ranges(layout.stage_layers)[stage]
        self.decoder = TransformerBlock(
            self.config,
            stack_spec(shape, layout, final_norm=True, layer_class=DeepStackLayer, held=held),
            pre_process=self.pre_process,
            post_process=self.post_process,
            pg_collection=megatron,
            vp_stage=self.vp_stage,
        ).to(groups.device)
        if self.post_process:
            self.output_layer = LossHead(
                shape.hidden,
                shape.vocab,
                shape.padded_vocab,
                config=stack_config(shape, layout, gradient_accumulation_fusion=False),
                init_method=self.config.init_method,
                skip_weight_param_allocation=shape.tied and self.pre_process,
                tp_group=megatron.tp,
            )
        if self.pre_process or self.post_process:
            self.setup_embeddings_and_output_layer()
            # Megatron sets this for a tied weight whose lookup has an ordinary gradient. Here both uses are fused.
            self.shared_embedding_or_output_weight().zero_out_wgrad = False
        self._rotary = RotaryTable(shape, groups.device) if shape.rope_axes else None

    def add_tower(self, tower: torch.nn.Module) -> None:
        self.tower: Any = tower
        # Megatron buckets parameters in their modules' order, and overlaps best if that is their order of use.
        for name in [name for name in self._modules if name not in ("embedding", "tower")]:
            self._modules[name] = self._modules.pop(name)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden], whole on every tensor-parallel rank"""
        embeddings = self.embedding.word_embeddings(tokens)
        if self.shape.pad_token is None:
            return embeddings
        return torch.where((tokens == self.shape.pad_token)[:, None], embeddings.detach(), embeddings)

    def transform(self, embeddings: Tensor | None, share: RankShare, additions: Sequence[Tensor] = ()) -> Tensor:
        """-> [tokens, 1, hidden], split under sequence parallelism. Later stages take their input from the pipeline.

        Layer n adds `additions[n]` to its output. They have the shape of `embeddings`, and are given with them.
        """
        if (limit := self.shape.learned_positions or self.shape.sliding_window) and share.longest > limit:
            raise UserError(
                f"A sample has {share.longest} tokens, but the language model takes at most {limit}. "
                "Lower the setting that limits their length."
            )
        hidden = None
        if embeddings is not None:
            if self.shape.learned_positions:
                embeddings = embeddings + self.embedding.position_embeddings(share.positions[0])
            blocks = [self._split(block[:, None]) for block in (embeddings, *additions)]
            hidden = torch.cat(blocks) if additions else blocks[0]
        plan = AttentionPlan(
            rotary=self._rotary(share, self.config.params_dtype) if self._rotary else None,
            segments=share.segments,
            causal=True,
            context_group=share.context_group,
            rows=len(share.tokens) // (self.tp_group.size() if self.config.sequence_parallel else 1),
        )
        return self.decoder(hidden, attention_mask=None, packed_seq_params=plan)

    def whole(self, hidden: Tensor) -> Tensor:
        """What `transform` gave -> [tokens, hidden], for work that every tensor-parallel rank does alike."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        return hidden.squeeze(1)

    def token_losses(self, hidden: Tensor, share: RankShare) -> Tensor:
        """Each label's cross-entropy times its weight. No other token meets the head."""
        return self._losses(self.whole(hidden), share)

    def _losses(self, whole: Tensor, share: RankShare) -> Tensor:
        weight = self.shared_embedding_or_output_weight() if self.shape.tied else self.output_layer.weight
        losses = self.output_layer(whole.index_select(0, share.labelled), weight, share.labels)
        return losses if share.run.weights is None else losses * share.label_weights

    def _split(self, hidden: Tensor) -> Tensor:
        if not self.config.sequence_parallel:
            return hidden
        return tensor_parallel.scatter_to_sequence_parallel_region(hidden, self.tp_group)


def _pipeline_settings(layout: Layout) -> dict[str, Any]:
    # Megatron is not told of context parallelism here: the attention does it, and its loss is already per token.
    if layout.pipeline == 1:
        return {}
    stages = [["decoder"] * layers for layers in layout.stage_layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual_pipeline if layout.virtual_pipeline > 1 else None,
        "pipeline_model_parallel_layout": stages,
        "pipeline_dtype": DTYPES[layout.precision],
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # there are no experts, but the default refuses variable lengths
        "deallocate_pipeline_outputs": True,
    }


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
                received, carried = received.split([len(received) - carried_rows, carried_rows])
                features = carried[:, 0]
                self.set_input_tensor([received])
            hidden = self.transform(None, share)
        if not self.post_process:
            return torch.cat([hidden, features[:, None]]) if carried_rows else hidden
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


class DeepStackLayer(TransformerLayer):
    """Adds the first block below its hidden states, if there is one, to its output, and passes the others on."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        rows = options["packed_seq_params"].rows
        if len(hidden_states) == rows:
            return super().forward(hidden_states, *arguments, **options)
        hidden, addition, *later = hidden_states.split(rows)
        hidden, context = super().forward(hidden, *arguments, **options)
        return torch.cat([hidden + addition, *later]), context


class RotaryTable:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self.theta, self.scaling, self.width = shape.rope_theta, shape.rope_scaling, 2 * len(shape.rope_axes)
        self.axes = torch.tensor(shape.rope_axes, device=device)
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32) / self.width
        self.exponents = exponents.to(device)
        self.short, self.long = (each.to(device) for each in self._fixed_frequencies(self.theta**exponents))

    def __call__(self, share: RankShare, dtype: torch.dtype) -> Rotary:
        angles = share.positions[self.axes].T.float() * self._frequencies(share.extents[:, None])
        return Rotary(angles, dtype, self.scaling.magnitude)

    def _fixed_frequencies(self, periods: Tensor) -> tuple[Tensor, Tensor]:
        """For samples within the original length, and for longer ones."""
        scaling = self.scaling
        if scaling.kind == "longrope":
            short, long = (1.0 / (torch.tensor(factors) * periods) for factors in (scaling.short, scaling.long))
            return short, long
        frequencies = torch.tensor(scaling.frequencies, dtype=torch.float32) if scaling.frequencies else 1.0 / periods
        return frequencies, frequencies

    def _frequencies(self, extents: Tensor) -> Tensor:
        """Each token follows its own sample, so what else is in the micro-batch changes nothing."""
        scaling = self.scaling
        if scaling.kind == "longrope":
            return torch.where(extents > scaling.original_length, self.long, self.short)
        if scaling.kind == "dynamic":
            stretch = scaling.factor * extents.clamp(min=scaling.original_length) / scaling.original_length
            theta = self.theta * (stretch - (scaling.factor - 1)) ** (self.width / (self.width - 2))
            return 1.0 / theta**self.exponents
        return self.short
