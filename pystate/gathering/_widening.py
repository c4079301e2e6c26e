"""Plans how the rows of an array move when the array is widened in place."""

from pystate.gathering._leaves import NDArray
from pystate.gathering._memory import HUGE_BYTES
from pystate.kernels._copy import RowOrder

# A move holds a block's slice of the wider array, and a view of its rows where they lie now.
Move = tuple[slice, NDArray]


def plan_moves(narrow: NDArray, order: RowOrder, done: int) -> list[Move]:
    """Return the blocks that hold each rank's first `done` rows, in the order of their addresses.

    Every row moves to a higher address, so the moves must be made from the last to the first.
    """
    if order.row_step == 1:
        spans = [order.rows_of(rank, 0, done) for rank in range(order.ranks)]
    else:
        spans = [slice(0, done * order.ranks)]
    rows_per_block = max(1, HUGE_BYTES // narrow[0].nbytes)
    moves = []
    for span in spans:
        stop = min(span.stop, len(narrow))
        for start in range(span.start, stop, rows_per_block):
            block = slice(start, min(start + rows_per_block, stop))
            moves.append((block, narrow[block]))
    return moves
