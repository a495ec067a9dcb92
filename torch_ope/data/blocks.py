"""A log as blocks of consecutive rows: the units in which it is read, sampled and shared out."""

import numpy as np

from torch_ope.data.transitions import Transitions
from torch_ope.observations import Array

BLOCK_ROWS = 4096


def all_blocks(log: Transitions) -> Array:
    """The numbers of all the log's blocks."""
    return np.arange(-(-len(log) // BLOCK_ROWS))


def rows_of(blocks: Array, log: Transitions) -> Array:
    """The numbers of the rows in those blocks."""
    rows = (blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
    return rows[rows < len(log)]


def sampled_blocks(log: Transitions, most: int) -> Array:
    """All the blocks, or `most` of them, evenly spread. Some of those are held out, if any block is."""
    blocks = all_blocks(log)
    if len(blocks) <= most:
        return blocks

    def spread(among: Array, count: int) -> Array:
        return among[((np.arange(count) + 0.5) * len(among) / count).astype(int)] if count else among[:0]

    held = log.held_out[blocks * BLOCK_ROWS]
    count = -(-most * int(held.sum()) // len(blocks))
    return np.union1d(spread(blocks[held], count), spread(blocks[~held], most - count))


def dealt(blocks: Array, log: Transitions, hands: int) -> list[Array]:
    """`blocks` dealt out in turn into `hands` groups. Those that open in the same episode stay together."""
    _, turns = np.unique(log.clusters[blocks * BLOCK_ROWS], return_inverse=True)
    return [blocks[turns % hands == hand] for hand in range(hands)]


def runs(blocks: Array, size: int) -> list[Array]:
    """`blocks` in consecutive groups of `size`."""
    return [blocks[first : first + size] for first in range(0, len(blocks), size)]
