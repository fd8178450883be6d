"""M-RoPE positions of one sample, as `get_rope_index` of transformers 5 gives them."""

from collections.abc import Sequence

import numpy as np

from megatron_patch.data.media.visual import Visual


def mrope_positions(
    length: int, spans: Sequence[tuple[int, Visual]], merge_size: int, tokens_per_second: float | None
) -> np.ndarray:
    """int64 [3, length] for time, height and width. A span is the index of a visual's first token, and the visual.

    Without `tokens_per_second`, each step of a video's time axis counts as one.
    """
    positions = np.empty((3, length), dtype=np.int64)
    done = next_position = 0
    for start, visual in spans:
        positions[:, done:start] = np.arange(start - done) + next_position
        next_position += start - done
        steps, height, width = visual.grid
        block = np.indices((steps, height // merge_size, width // merge_size)).reshape(3, -1)
        if tokens_per_second is not None:
            # In float32, since a product just below a whole number must round as it does in transformers.
            interval = np.float32(tokens_per_second) * np.float32(visual.seconds_per_grid)
            block[0] = block[0].astype(np.float32) * interval
        done = start + visual.tokens
        positions[:, start:done] = block + next_position
        next_position += int(block.max()) + 1
    positions[:, done:] = np.arange(length - done) + next_position
    return positions
