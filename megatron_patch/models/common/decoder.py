"""The one Megatron decoder: embedding, layers and head, for one pipeline stage.

A pipeline stage back-propagates through one tensor only. Features that reached it in another way would silently get
no gradient, so they travel as extra rows below the hidden states.
From top to bottom that tensor holds: the hidden states; one block of the same size for each of the next layers to add
to its output (DeepStack); and the rows that are carried to the last stage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.blocks import Layer, Plan
from megatron_patch.models.common.experts import ExpertLayer, ExpertLoad, Routing
from megatron_patch.models.common.head import LossHead
from megatron_patch.models.common.rotary import RotaryTable
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.stack import DTYPES, stack_config, stack_spec
from megatron_patch.models.common.tower import Frames, Tower
from megatron_patch.runtime.groups import Groups
from megatron_patch.runtime.layout import Layout, stage_ranges


@dataclass(frozen=True)
class Scored:
    """What the head was given, and found beside the losses."""

    share: RankShare
    correct: Tensor | None  #: for each label, whether it is the likeliest token; only without gradients


class Decoder(LanguageModule):
    """Has GPTModel's module names without building on it: that class is deprecated, and owns its forward pass."""

    model_type = ModelType.encoder_or_decoder
    recomputed = 0  #: its layers that the next micro-batch recomputes
    scored: list[Scored] | None = None  #: if it is a list, each use of the head is added to it
    load: ExpertLoad | None = None  #: that of the batch in which the next micro-batch counts
    fillers: Sequence[int] = ()  #: its samples that only hold a place, and do not count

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
            self.embedding = LanguageModelEmbedding(
                self.config,
                shape.padded_vocab,
                shape.learned_positions,
                "learned_absolute" if shape.learned_positions else "none",
                scatter_to_sequence_parallel=False,
                tp_group=megatron.tp,
            ).to(groups.device, self.config.params_dtype)
        held = stage_ranges(layout.stage_layers)[stage]
        self.decoder = TransformerBlock(
            self.config,
            stack_spec(shape, layout, final_norm=True, layer_class=DecoderLayer, held=held),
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
                config=self.config,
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

    def transform(
        self, embeddings: Tensor | None, share: RankShare, additions: Sequence[Tensor] = (), every_token: bool = False
    ) -> Tensor:
        """-> [tokens, 1, hidden], split under sequence parallelism. Later stages take their input from the pipeline.

        Layer n adds `additions[n]` to its output. They have the shape of `embeddings`, and are given with them.
        Without `every_token`, the last stage gives only the rows that `token_losses` needs.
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
            if self.groups.layout.expert > 1 and not hidden.requires_grad and self._tower_trains():
                # Ranks that have images send gradients back through this one's experts.
                hidden = hidden.detach().requires_grad_()
        plan = DecoderPlan(
            rotary=self._rotary(share.positions, share.extents) if self._rotary else None,
            segments=share.segments,
            causal=True,
            context=share.context,
            recomputed=self.recomputed,
            recomputes_mlps=self.groups.layout.recompute == "selective",
            read_rows=None if every_token else share.read_rows,
            rows=len(share.tokens) // (self.tp_group.size() if self.config.sequence_parallel else 1),
            routing=Routing(self.load, share.real_rows(self.fillers)) if self.load else None,
        )
        return self.decoder(hidden, attention_mask=None, packed_seq_params=plan)

    def whole(self, hidden: Tensor) -> Tensor:
        """What `transform` gave -> [tokens, hidden], for work that every tensor-parallel rank does alike."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        return hidden.squeeze(1)

    def token_losses(self, hidden: Tensor, share: RankShare) -> Tensor:
        """Each label's cross-entropy times its weight. No other token meets the head."""
        return self._losses(self.whole(hidden).index_select(0, share.labelled_among_read), share)

    def _losses(self, labelled: Tensor, share: RankShare) -> Tensor:
        weight = self.shared_embedding_or_output_weight() if self.shape.tied else self.output_layer.weight
        losses, correct = self.output_layer(labelled, weight, share.labels)
        if self.scored is not None:
            self.scored.append(Scored(share, correct))
        return losses if share.run.weights is None else losses * share.label_weights

    def _tower_trains(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.tower.parameters())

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
    overlaps = layout.overlap and layout.virtual_pipeline > 1  # Megatron's plain schedule cannot
    return {
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual_pipeline if layout.virtual_pipeline > 1 else None,
        "pipeline_model_parallel_layout": stages,
        "pipeline_dtype": DTYPES[layout.precision],
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # even without experts, the default refuses variable lengths
        "deallocate_pipeline_outputs": True,
        "batch_p2p_sync": False,  # or each exchange would wait for the whole GPU
        "overlap_p2p_comm": overlaps,
        "batch_p2p_comm": not overlaps,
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
            features = features[:carried_rows].clone()  # a view would hold all of the tower's output
            hidden = self.transform(embeddings, share, additions, bool(finish))
            del embeddings, additions  # the head needs the room
        else:
            received = self.decoder.input_tensor
            features = received.new_zeros(0, self.shape.hidden)
            if carried_rows:
                received, carried = received.split([len(received) - carried_rows, carried_rows])
                features = carried[:, 0]
                self.set_input_tensor([received])
            hidden = self.transform(None, share, every_token=bool(finish))
        if not self.post_process:
            return torch.cat([hidden, features[:, None]]) if carried_rows else hidden
        if not finish:
            return self.token_losses(hidden, share)
        whole = self.whole(hidden)
        return finish(self._losses(whole.index_select(0, share.labelled), share), whole, features)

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
        return self.groups.layout.overlap and self._tower_trains()


@dataclass(kw_only=True)
class DecoderPlan(Plan):
    rows: int  #: of the hidden states on this rank; further rows are features for later layers
    read_rows: Tensor | None  #: of those, the ones whose output from the last layer is read; None for all
    routing: Routing | None = None


class DecoderLayer(Layer):
    """Adds the first block below its hidden states, if there is one, to its output, and passes the others on."""

    def forward(self, hidden: Tensor, packed_seq_params: DecoderPlan, **_: Any) -> tuple[Tensor, None]:
        plan = packed_seq_params
        if len(hidden) == plan.rows:
            return super().forward(hidden, plan)
        hidden, addition, *later = hidden.split(plan.rows)
        return torch.cat([super().forward(hidden, plan)[0] + self._read(addition, plan), *later]), None

    def feed_forward(self, hidden: Tensor, plan: DecoderPlan) -> Tensor:
        if isinstance(self.mlp, ExpertLayer):
            output = self.mlp(self.pre_mlp_layernorm(hidden), plan.routing, self._read_rows(plan))
            return self._read(hidden, plan) + output
        return super().feed_forward(self._read(hidden, plan), plan)

    def _read(self, rows: Tensor, plan: DecoderPlan) -> Tensor:
        return rows if (read := self._read_rows(plan)) is None else rows.index_select(0, read)

    def _read_rows(self, plan: DecoderPlan) -> Tensor | None:
        return plan.read_rows if self.layer_number == self.config.num_layers else None
