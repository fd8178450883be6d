"""The rules of any decoder, from the names that it has as a language model on its own."""

from collections.abc import Iterator

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.mapping import HEAD, LayerNames, norm_rules, stack_rules

EMBEDDING = "model.embed_tokens.weight"


def decoder_rules(
    shape: DecoderShape,
    names: LayerNames,
    *,
    embedding: str = EMBEDDING,
    layers: str = "model.layers",
    norm: str = "model.norm",
    head: str = HEAD,
) -> Iterator[Rule]:
    table, padded = (shape.vocab, shape.hidden), (shape.padded_vocab, shape.hidden)
    yield rename("embedding.word_embeddings.weight", embedding, table, padded)
    yield from stack_rules("decoder", layers, shape, names)
    yield from norm_rules("decoder.final_layernorm", norm, shape)
    if not shape.tied:
        yield rename("output_layer.weight", head, table, padded)
