"""How work is dealt to threads. The simulator starts a Python thread for each, so it gets few."""

from functools import lru_cache
from typing import NamedTuple

from psbench_kernels.cuda.jit import SIMULATED

THREADS = 4 if SIMULATED else 256  # in a block, at most
TILE = 16 if SIMULATED else 512  # items for a block whose threads cooperate
_MAX_BLOCKS = 2 if SIMULATED else 4096  # fills the largest GPU a few times over


class Grid(NamedTuple):
    blocks: tuple[int, int]
    threads: tuple[int, int]


@lru_cache
def over_items(count: int) -> Grid:
    """For a kernel that strides over items, a thread to each."""
    return Grid((min(_parts(count, THREADS), _MAX_BLOCKS), 1), (THREADS, 1))


@lru_cache
def over_tiles(count: int) -> Grid:
    """For a kernel in which each block takes `TILE` neighbouring items."""
    return Grid((_parts(count, TILE), 1), (THREADS, 1))


@lru_cache
def over_cells(rows: int, width: int, rows_a_thread: int = 1) -> Grid:
    """For a kernel that strides over columns along x, and over rows along y.

    Neighbouring threads touch neighbouring addresses. A block is as wide as a row, be that 17,
    so few threads idle; a row wider than a block is spread over many blocks.
    """
    lanes = max(1, min(width, THREADS))
    groups = THREADS // lanes
    across = min(_parts(width, lanes), _MAX_BLOCKS)
    down = min(_parts(rows, groups * rows_a_thread), _MAX_BLOCKS // max(across, 1))
    return Grid((across, down), (lanes, groups))


def over_tiles_of_cells(rows: int, width: int) -> Grid:
    """Blocks as in `over_cells`. Along x each takes `TILE` rows; along y they share the columns."""
    (across, _), threads = over_cells(rows, width)
    return Grid((_parts(rows, TILE), across), threads)


@lru_cache
def rounded(grid: Grid) -> Grid:
    """With powers of two of blocks, so that batches of about one size share a graph."""
    across, down = (1 << (blocks - 1).bit_length() for blocks in grid.blocks)
    return Grid((across, down), grid.threads)


def _parts(count: int, size: int) -> int:
    return -(-count // size)
