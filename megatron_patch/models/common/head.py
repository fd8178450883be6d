"""The output layer fused with cross-entropy, so that a long sequence never holds all its logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, copy_to_tensor_model_parallel_region
from torch import Tensor

from megatron_patch.models.common.kernels import add_product
from megatron_patch.models.common.linear import added_to_buffer

#: Logits computed at a time on a GPU: enough to fill it.
GPU_CHUNK_LOGITS = 1 << 26
#: All that a CPU gets. For a few labels its matrix multiply adds a chunk's terms one by one, and loses the tiny ones.
MIN_CHUNK_COLUMNS = 1024
#: How much of the softmax is kept for the backward pass. The rest is computed again there.
KEPT_BYTES = 1 << 29


class LossHead(ColumnParallelLinear):
    """Megatron's layer holds the weight, for its sharding and checkpoint names; the forward pass is ours."""

    def __init__(self, hidden: int, vocab: int, padded_vocab: int, **options: Any) -> None:
        super().__init__(hidden, padded_vocab, bias=False, **options)
        self.first_token = self.tp_group.rank() * self.output_size_per_partition
        self.real_rows = min(max(vocab - self.first_token, 0), self.output_size_per_partition)  # the rest is padding
        self.vocab = vocab
        self.smoothing = 0.0  #: the share of each label that is spread over the real vocabulary
        #: For tokens whose rows train while the weight is frozen: what gives the rows, and {row here: its number}.
        self.learnt: tuple[Callable[[], Tensor], dict[int, int]] | None = None

    def learn_rows(self, ids: Sequence[int], rows: Callable[[], Tensor]) -> None:
        here = {token - self.first_token: number for number, token in enumerate(ids)}
        self.learnt = rows, {row: number for row, number in here.items() if 0 <= row < self.real_rows}

    def forward(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """[labels, hidden], whole on every tensor-parallel rank -> each label's loss

        Without gradients, also whether each label is the likeliest token. Of equal ones, that is the first.
        """
        hidden = copy_to_tensor_model_parallel_region(hidden, self.tp_group)
        rows = None
        if self.learnt:
            rows = copy_to_tensor_model_parallel_region(self.learnt[0](), self.tp_group)
            weight.data[list(self.learnt[1])] = rows.detach()[list(self.learnt[1].values())]
        return _CrossEntropy.apply(hidden, weight, rows, labels - self.first_token, self, not torch.is_grad_enabled())


class _CrossEntropy(torch.autograd.Function):
    """Works through the vocabulary rather than the tokens, so each row of the weight's gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, learnt: Tensor | None, labels: Tensor, head: LossHead, judges: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`learnt` only takes the gradient of its rows, which the weight already holds."""
        ctx.head, ctx.learnt, rows, group = head, learnt, head.real_rows, head.tp_group
        width = max(MIN_CHUNK_COLUMNS, GPU_CHUNK_LOGITS // max(len(hidden), 1) if hidden.is_cuda else 0)
        starts = range(0, rows, width) if len(hidden) else ()  # without labels, the vocabulary need not be read
        ctx.chunks = [slice(start, min(start + width, rows)) for start in starts]
        ctx.kept, ctx.weight, room = {}, weight, KEPT_BYTES if any(ctx.needs_input_grad) else 0
        normaliser = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(normaliser)
        favourite = torch.stack([normaliser, picked])  # the highest logit so far, and 1 if that is the label's
        for chunk in ctx.chunks:
            logits = (hidden @ weight[chunk].T).float()
            columns, here = _columns(labels, chunk)
            picked += torch.where(here, logits.gather(1, columns)[:, 0], 0) * (1 - head.smoothing)
            if head.smoothing:
                picked += logits.sum(dim=1) * (head.smoothing / head.vocab)
            highest = logits.amax(dim=1)
            if judges:
                is_label = logits.argmax(dim=1) + chunk.start == labels
                favourite = _first_highest(torch.stack([favourite, torch.stack([highest, is_label.float()])]))
            exponentials = logits.sub_(highest[:, None]).exp_()
            normaliser = torch.logaddexp(normaliser, highest + exponentials.sum(dim=1).log())
            if (room := room - exponentials.nbytes) >= 0:
                ctx.kept[chunk.start] = exponentials, highest
        if group.size() > 1:
            own = torch.stack([normaliser, picked, *(favourite if judges else ())])
            everyone = own.new_empty(group.size(), *own.shape)
            dist.all_gather(list(everyone), own, group=group)
            normaliser, picked = everyone[:, 0].logsumexp(dim=0), everyone[:, 1].sum(dim=0)
            if judges:
                favourite = _first_highest(everyone[:, 2:])
        ctx.save_for_backward(hidden, labels, normaliser)
        return normaliser - picked, favourite[1].bool() if judges else None

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (hidden, labels, normaliser), weight, head = ctx.saved_tensors, ctx.weight, ctx.head
        learnt_gradient = None if ctx.learnt is None else torch.zeros_like(ctx.learnt)
        # `upstream` scales each token's row. Applying it to the narrow matrices saves a pass over the logits.
        scaled = (hidden * upstream[:, None]).to(hidden.dtype)
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        for chunk in ctx.chunks:
            if chunk.start in ctx.kept:
                exponentials, highest = ctx.kept.pop(chunk.start)
                softmax = exponentials.mul_((highest - normaliser).exp()[:, None])
            else:
                softmax = (hidden @ weight[chunk].T).float().sub_(normaliser[:, None]).exp_()
            columns, here = _columns(labels, chunk)
            if head.smoothing:
                softmax -= head.smoothing / head.vocab
            gradient = softmax.scatter_add_(1, columns, here.float()[:, None] * (head.smoothing - 1)).to(hidden.dtype)
            add_product(hidden_gradient, gradient, weight[chunk])
            if weight.requires_grad:
                add_product(weight.main_grad[chunk], gradient.T, scaled)
            elif learnt_gradient is not None and (rows := [r for r in head.learnt[1] if chunk.start <= r < chunk.stop]):
                numbers, in_chunk = [head.learnt[1][row] for row in rows], [row - chunk.start for row in rows]
                learnt_gradient[numbers] = gradient[:, in_chunk].T @ scaled
        hidden_gradient = (hidden_gradient * upstream[:, None]).to(hidden.dtype)
        return hidden_gradient, added_to_buffer(weight), learnt_gradient, None, None, None


def _first_highest(candidates: Tensor) -> Tensor:
    """[candidates, 2, labels] -> [2, labels], chosen by the first of the two values"""
    return candidates.take_along_dim(candidates[:, :1].argmax(dim=0, keepdim=True), dim=0)[0]


def _columns(labels: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in the chunk, or any valid one, and whether it really is there."""
    columns = labels.clamp(chunk.start, chunk.stop - 1)
    return (columns - chunk.start)[:, None], columns == labels
