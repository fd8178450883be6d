"""A whole layer's footprint, from those of its two halves: with its norms and residuals, and under recomputation."""

from dataclasses import replace
from typing import NamedTuple

from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.footprint import Footprint, Usage, chain, keeping
from megatron_patch.models.common.layers import Experts, LayerKind, Sublayer, stack_norm


class LayerCosts(NamedTuple):
    plain: Footprint
    recomputed: Footprint
    without_backward: Footprint

    def at(self, place: int, recomputed: int) -> Footprint:
        """`place` counts from the first layer that has a backward pass."""
        return self.without_backward if place < 0 else self.recomputed if place < recomputed else self.plain


def layer_costs(shape: StackShape, kind: LayerKind, usage: Usage, read: float, recomputes_mlp: bool) -> LayerCosts:
    """`read` rows go through the MLP."""
    attention, mlp = _halves(shape, kind, usage, read)
    bare_attention, bare_mlp = _halves(shape, kind, replace(usage, has_backward=False), read)
    bare, own = chain(bare_attention, bare_mlp), usage.own
    recomputed = _recomputed(chain(attention, mlp), bare, own, shape.hidden)
    if recomputes_mlp:
        mlp = _recomputed(mlp, bare_mlp, own, shape.hidden)
    return LayerCosts(chain(attention, mlp), recomputed, bare)


def _halves(shape: StackShape, kind: LayerKind, usage: Usage, read: float) -> tuple[Footprint, Footprint]:
    attention = _half(shape, kind.attention, usage, "input_layernorm", "self_attention")
    mlp = _half(shape, kind.mlp, replace(usage, rows=read), "pre_mlp_layernorm", "mlp")
    if not usage.has_backward:  # nothing keeps the layer's input, but its caller holds it
        return attention, mlp.beside(usage.own.size(shape.hidden))
    if isinstance(kind.mlp, Experts):  # its router sees every row
        unread = replace(usage, rows=usage.rows - read).own
        routed = stack_norm(shape, unread, "pre_mlp_layernorm", shape.hidden).kept + unread.size(shape.hidden)
        mlp = chain(keeping(routed), mlp)
    return attention, mlp


def _half(shape: StackShape, sublayer: Sublayer, usage: Usage, norm: str, slot: str) -> Footprint:
    stream = usage.own.size(shape.hidden)
    steps = [stack_norm(shape, usage.own, norm, shape.hidden), sublayer.footprint(shape, usage.within(slot))]
    if not usage.has_backward:
        return Footprint(0, max(steps[0].forward, 2 * stream + steps[1].forward), 0)
    if shape.layer_scale and usage.trained:
        steps.append(usage.step(stream, stream, kept=stream))
    return chain(*steps).beside(backward=stream)  # the residual's gradient


def _recomputed(plain: Footprint, bare: Footprint, own: Usage, hidden: int) -> Footprint:
    """Only the input is kept. The backward pass holds the recomputed output too."""
    stream = own.size(hidden)
    return Footprint(stream, bare.forward, plain.peak + stream + (stream if own.widened(1) else 0))
