"""What one micro-batch takes in each stage, by following its way through the tower, the decoder and the head."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from megatron_patch.models.common.architecture import Architecture, StackShape, TowerShape, round_up
from megatron_patch.models.common.footprint import Footprint, Usage, chain, keeping
from megatron_patch.models.common.frames import HELD_BYTES
from megatron_patch.models.common.head import GPU_CHUNK_LOGITS, KEPT_BYTES, MIN_CHUNK_COLUMNS
from megatron_patch.models.common.layers import LayerKind, stack_norm
from megatron_patch.planning.layer_costs import LayerCosts, layer_costs
from megatron_patch.planning.parameters import Learning, Parameters, split_around_tower
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.layout import Layout

INDEX_BYTES = 88  #: for each token: the eleven int64 of a `RankShare`


class Sharing(NamedTuple):
    """All that a micro-batch's footprint depends on in a layout, but for where the stages end."""

    on_gpu: bool
    value_bytes: int
    tensor: int
    sequence: bool
    context: int
    expert: int
    replicated_tower: bool
    recomputes_mlps: bool

    @classmethod
    def of(cls, layout: Layout) -> "Sharing":
        return cls(
            on_gpu=layout.device == "cuda",
            value_bytes=layout.value_bytes,
            tensor=layout.tensor,
            sequence=layout.sequence,
            context=layout.context,
            expert=layout.expert,
            replicated_tower=layout.replicated_tower,
            recomputes_mlps=layout.recompute == "selective",
        )


class Stage(NamedTuple):
    tower: Footprint  #: with the embedding, and the merging of both
    decoder: Footprint
    head: Footprint


class Activations:
    """Of the fullest among the ranks that share a stage."""

    def __init__(
        self, model: Architecture, parameters: Parameters, dropout: bool, sizes: Sizes, sharing: Sharing, load: float
    ) -> None:
        self._decoder, self._tower, self._parameters = model.decoder, model.tower, parameters
        self._sizes, self._sharing = sizes, sharing
        chunks = 2 * sharing.context if sharing.context > 1 else 1
        lengths = [round_up(length, chunks) for length in sizes.lengths]
        self.tokens = Usage(
            rows=sum(lengths) / sharing.context,
            value_bytes=sharing.value_bytes,
            on_gpu=sharing.on_gpu,
            shards=sharing.tensor,
            sequence=sharing.sequence,
            context=sharing.context,
            expert=sharing.expert,
            expert_load=load,
            spans=tuple(lengths),
            prefixed=sizes.prefixed,
            rotates=bool(self._decoder.rope_axes),
            dropout=dropout,
        )
        tower, shards = self._tower, 1 if sharing.replicated_tower else sharing.tensor
        frames = self._own_frames(sharing.context * sharing.tensor // shards)
        self.patches = replace(
            self.tokens,
            rows=sum(tower.frame_rows(*frame) for frame in frames),
            shards=shards,
            sequence=sharing.sequence and shards > 1,
            context=1,
            spans=tuple(map(math.prod, frames)),
            prefixed=0,
            rotates=bool(tower.rope_theta),
        )
        self._windows = tuple(span for frame in frames for span in _window_spans(tower, *frame))
        self._own_features = sum(tower.frame_tokens(*frame) for frame in frames)
        self._features = sum(tower.frame_tokens(*frame) for frame in sizes.frames)
        self._additions = tower.additions if sizes.frames else 0
        self._labels = min(sizes.labelled, self.tokens.rows)  # labels come in runs, so one rank may have them all
        self.stage = functools.cache(self._stage)
        self._front = functools.cache(self._tower_and_embedding)

    def _stage(self, layers: range, recomputed: int, recomputed_in_tower: int) -> Stage:
        is_first, is_last = layers.start == 0, layers.stop == self._decoder.layers
        stream = self.tokens.own.size(self._decoder.hidden)
        first_backward = self._parameters.decoder_backward.start if is_first else 0
        steps = [keeping(self.tokens.rows * INDEX_BYTES), self._rotary_table(self._decoder, self.tokens)]
        for layer in layers:
            place, later = layer - max(layers.start, first_backward), max(0, self._additions - layer)
            if 0 <= place < recomputed or (place >= 0 and not self.tokens.widened(1)):
                steps.append(keeping(stream * later))  # DeepStack's features share one tensor with the kept input
            elif place == 0 and not is_first:
                steps.append(keeping(stream * (1 + later)))  # the schedule holds what a stage has received
            steps.append(self._decoder_layers[layer].at(place, recomputed))
        decoder, head = chain(*steps), self._head if is_last else Footprint()
        if not is_first:
            return Stage(Footprint(), decoder, head)
        # The model's `forward` holds the embeddings, and what DeepStack adds to them, until the layers are done.
        held = self._merged(self.tokens.rows)
        if not (self._additions or self.tokens.sequence or self.tokens.widened(1) or first_backward):
            held -= stream  # the first layer keeps the embeddings anyway
        return Stage(self._front(recomputed_in_tower), decoder.beside(held), head)

    @functools.cached_property
    def _decoder_layers(self) -> list[LayerCosts]:
        shape, tokens, pieces = self._decoder, self.tokens, self._parameters.decoder_layers

        @functools.cache
        def alike(kind: LayerKind, learning: Learning, is_last: bool) -> LayerCosts:
            read = self._read_rows if is_last else tokens.rows
            return layer_costs(shape, kind, learning.of(tokens), read, self._sharing.recomputes_mlps)

        return [alike(kind, pieces[n].learning, n == shape.layers - 1) for n, kind in enumerate(shape.layer_kinds)]

    @functools.cached_property
    def _tower_layers(self) -> list[LayerCosts]:
        shape, patches, pieces = self._tower, self.patches, self._parameters.tower_layers

        @functools.cache
        def alike(kind: LayerKind, learning: Learning, has_windows: bool) -> LayerCosts:
            usage = replace(patches, spans=self._windows) if has_windows else patches
            return layer_costs(shape, kind, learning.of(usage), patches.rows, recomputes_mlp=False)

        return [
            alike(kind, pieces[n].learning, n not in shape.full_attention_layers)
            for n, kind in enumerate(shape.layer_kinds[: shape.layers_run])
        ]

    @property
    def _read_rows(self) -> float:
        """Those that go through the last MLP: only the labelled ones, unless a task reads more than the head does.
        Under sequence parallelism, each rank reads as many as the one with the most labels."""
        tokens = self.tokens
        for_head = self._labels * (tokens.shards if tokens.sequence else 1)
        return tokens.rows if self._sizes.head_values else min(tokens.rows, for_head)

    @functools.cached_property
    def _head(self) -> Footprint:
        shape, last = self._decoder, self._parameters.last.learning.of(self.tokens)
        read = replace(last, rows=self._read_rows)
        labels, columns = replace(last, rows=self._labels), min(shape.vocab, shape.padded_vocab / last.shards)
        chunk = min(columns, max(MIN_CHUNK_COLUMNS, GPU_CHUNK_LOGITS // max(labels.rows, 1) * last.on_gpu))
        softmax, hidden = min(labels.fp32(columns), KEPT_BYTES), labels.size(shape.hidden)
        # A chunk's logits are made while the last one's are still there: in fp32, and before that in bf16.
        logits = 2 * labels.fp32(chunk) * (softmax < labels.fp32(columns))
        rounded = labels.size(chunk) * (labels.value_bytes < 4)
        in_loop = softmax + logits + rounded + max(rounded, labels.widened(chunk + shape.hidden))
        at_end = labels.fp32(chunk + shape.hidden) + rounded + hidden
        loss = Footprint(
            kept=hidden + softmax,
            forward=hidden + read.own.size(shape.hidden) + softmax + logits + rounded,
            backward=2 * hidden + labels.fp32(shape.hidden) + max(in_loop, at_end),
        )
        norm = stack_norm(shape, read.own, "decoder.final_layernorm", shape.hidden)
        return chain(norm, keeping(self._sizes.head_values * last.value_bytes), loss)

    def _tower_and_embedding(self, recomputed: int) -> Footprint:
        tokens, sizes, learns = self.tokens, self._sizes, self._parameters.tower_learns
        embeddings, trains = tokens.size(self._decoder.hidden), bool(self._parameters.embedding.trained)
        # The table's gradient is summed in fp32 for each token first. It waits until the tower's is done.
        summing = tokens.fp32(self._decoder.hidden) + embeddings * 2 * (tokens.value_bytes < 4)
        lookup = Footprint(0, 2 * embeddings, trains * (embeddings + summing))
        of_task = keeping(tokens.value_bytes * (sizes.kept_values + (0 if recomputed else sizes.recomputable_values)))
        if not sizes.frames:
            return chain(lookup, of_task)
        tower = chain(self._encoder(recomputed), of_task, self._projector).beside(embeddings, trains * embeddings)
        # `index_copy` keeps its source: the features of this rank's tokens, and of its frames if those are shared out.
        placed = self._merged(min(self._features, tokens.rows))
        kept = placed + self._merged(self._own_features) * (self._own_features < self._features)
        merging = replace(tokens, has_backward=learns).step(
            self._merged(self._features), self._merged(tokens.rows), kept, forward=placed + embeddings, backward=placed
        )
        return chain(lookup, tower, merging)

    def _encoder(self, recomputed: int) -> Footprint:
        shape, backward = self._tower, self._parameters.tower_backward
        rest = self._parameters.tower_rest.learning.of(self.patches)
        stream, values = rest.size(shape.hidden), self._sizes.pixel_bytes / self._sizes.patches
        centred = rest.size(values or shape.channels * shape.patch**2)
        embedding_trains = "tower.patch_embedding" in rest.trained
        embedding = Footprint(centred * embedding_trains, centred + 2 * stream, (centred + stream) * embedding_trains)
        layers = [costs.at(layer - backward.start, recomputed) for layer, costs in enumerate(self._tower_layers)]
        # The tower holds its embedded patches, and a copy of them in their windows' order, until its layers are done.
        held = stream * (1 + bool(shape.window)) + rest.own.size(shape.hidden) * shape.additions * (not backward)
        norms = [
            replace(rest, has_backward=bool(backward)).norm(rule.key.removesuffix(".weight"), shape.hidden, shape.norm)
            for rule in self._parameters.around_tower
            if len(rule.shape) == 1 and not rule.key.startswith("tower.projector.")
        ]
        table = self._rotary_table(shape, rest) if backward else Footprint()
        return chain(table, embedding, chain(*layers, *norms).beside(held))

    @functools.cached_property
    def _projector(self) -> Footprint:
        """Read from its weights: each vector is a norm's, each matrix a linear layer's, and between two of those lies
        an activation."""
        tower, parameters = self._tower, self._parameters
        usage = parameters.tower_rest.learning.of(self.patches)
        usage = replace(usage, rows=self._own_features, sequence=False, has_backward=parameters.tower_learns)
        # With DeepStack the mergers' inputs lie side by side, and one norm needs its own in a copy.
        copied = usage.has_backward and tower.additions and not usage.widened(1)
        steps, inner = [keeping(usage.size(tower.merged_hidden) if copied else 0)], 0.0
        for rule in parameters.around_tower:
            if not rule.key.startswith("tower.projector."):
                continue
            module, is_sharded = rule.key.removesuffix(".weight"), split_around_tower(rule.key)
            if len(rule.shape) == 1:
                steps.append(usage.norm(module, tower.merged_hidden, tower.norm))
                inner = 0
                continue
            (outputs, inputs), own = rule.shape, usage if is_sharded else replace(usage, shards=1)
            if inner:
                steps += [usage.step(inner, inner, kept=inner), own.row_linear(module, inputs, outputs)]
            else:
                steps.append(own.column_linear(module, inputs, outputs))
            inner = 0 if inner else own.size(outputs / own.shards)
        encoded, projected = usage.size(tower.merged_hidden) * (1 + tower.additions), self._merged(usage.rows)
        return chain(*steps).beside(encoded + projected, usage.has_backward * projected)

    def exchanged(self, layers: range) -> float:
        """Beside the micro-batches in flight, a stage holds another input, an input's gradient and an output's."""
        stream = self.tokens.own.size(self._decoder.hidden)
        entering, leaving = (stream * (1 + max(0, self._additions - layer)) for layer in (layers.start, layers.stop))
        return 2 * entering * (layers.start > 0) + leaving * (layers.stop < self._decoder.layers)

    def gathering_buffer(self, has_tower: bool) -> float:
        """Under sequence parallelism, Megatron keeps one for the inputs of all layers that train."""
        parameters, tokens, patches = self._parameters, self.tokens, self.patches
        in_tower = has_tower and patches.sequence and parameters.trains_tower_matrices
        in_decoder = tokens.sequence and parameters.trains_matrices
        return max(tokens.size(self._decoder.hidden) * in_decoder, patches.size(self._tower.hidden) * in_tower)

    def waiting_features(self, count: int) -> float:
        """The most that a frozen tower holds of frames that a step of `count` micro-batches uses again."""
        features = self._own_features * self._tower.merged_hidden * (1 + self._additions) * self.tokens.value_bytes
        return 0 if self._parameters.tower_backward else min(HELD_BYTES, count * features)

    def _merged(self, rows: float) -> float:
        """These many embeddings, with what DeepStack adds to each."""
        return rows * self._decoder.hidden * (1 + self._additions) * self.tokens.value_bytes

    def _own_frames(self, ranks: int) -> list[tuple[int, int]]:
        frames = self._sizes.frames
        if ranks == 1:
            return list(frames)
        shares: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
        for frame, owner in zip(frames, self._tower.frame_owners(frames, ranks), strict=True):
            shares[owner].append(frame)
        return max(shares, key=lambda own: sum(map(math.prod, own)))

    @staticmethod
    def _rotary_table(shape: StackShape, usage: Usage) -> Footprint:
        return keeping(usage.fp32(shape.head_dim) * usage.rotates)


def _window_spans(tower: TowerShape, height: int, width: int) -> list[int]:
    spans = (rows * columns for rows in tower.window_sides(height) for columns in tower.window_sides(width))
    return sorted(spans, reverse=True)
