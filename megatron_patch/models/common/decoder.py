"""The one Megatron decoder: embedding, layers and head, for one pipeline stage."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.attention import AttentionPlan, Rotary
from megatron_patch.models.common.head import LossHead
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.common.stack import DTYPES, stack_config, stack_spec
from megatron_patch.runtime.groups import Groups
from megatron_patch.runtime.layout import Layout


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
                fused, shape.padded_vocab, 0, "none", scatter_to_sequence_parallel=False, tp_group=megatron.tp
            )
        self.decoder = TransformerBlock(
            self.config,
            stack_spec(layout.stage_layers[stage], layout, final_norm=True),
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
        exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
        self._frequencies = (1.0 / shape.rope_theta**exponents).to(groups.device)
        self._rope_axes = torch.tensor(shape.rope_axes, device=groups.device)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden], whole on every tensor-parallel rank"""
        embeddings = self.embedding.word_embeddings(tokens)
        if self.shape.pad_token is None:
            return embeddings
        return torch.where((tokens == self.shape.pad_token)[:, None], embeddings.detach(), embeddings)

    def transform(self, embeddings: Tensor | None, share: RankShare) -> Tensor:
        """-> [tokens, 1, hidden], split under sequence parallelism. Later stages take their input from the pipeline."""
        if embeddings is not None:
            embeddings = embeddings[:, None]
            if self.config.sequence_parallel:
                embeddings = tensor_parallel.scatter_to_sequence_parallel_region(embeddings, self.tp_group)
        angles = share.positions[self._rope_axes].T.float() * self._frequencies
        plan = AttentionPlan(
            rotary=Rotary(angles, self.config.params_dtype),
            segments=share.segments,
            causal=True,
            context_group=share.context_group,
        )
        return self.decoder(embeddings, attention_mask=None, packed_seq_params=plan)

    def token_losses(self, hidden: Tensor, share: RankShare) -> Tensor:
        """Cross-entropy at the labelled positions. No other token meets the head."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        # Not `shared_embedding_or_output_weight`, which names the rows of new tokens when only they train.
        weight = (self.embedding.word_embeddings if self.shape.tied and self.pre_process else self.output_layer).weight
        return self.output_layer(hidden.squeeze(1).index_select(0, share.labelled), weight, share.labels)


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
