import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.checkpoint.distributed import cut


@given(st.integers(1, 4), st.integers(1, 5), st.booleans(), st.data())
def test_any_flat_range_is_cut_into_the_rectangles_that_it_covers(rows, width, vector, data):
    """The parameter is rank 1's gate and up halves of a tensor that two ranks share."""
    whole = torch.arange(4 * rows * width).view((4 * rows * width,) if vector else (4 * rows, width))
    quarters = whole.chunk(4)
    blocks = [ShardedTensor.from_rank_offsets("w", quarters[n], (0, n, 4), replica_id=(0, 0, 3)) for n in (1, 3)]
    flat = torch.cat([quarters[1], quarters[3]]).flatten()
    start = data.draw(st.integers(0, len(flat) - 1))
    owned = flat[start : data.draw(st.integers(start + 1, len(flat)))]
    pieces = list(cut(blocks, start, owned))
    assert torch.equal(torch.cat([piece.data.flatten() for piece in pieces]), owned)
    for piece in pieces:
        region = tuple(slice(at, at + size) for at, size in zip(piece.global_offset, piece.data.shape, strict=True))
        assert torch.equal(whole[region], piece.data)
