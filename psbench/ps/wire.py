"""What a worker and a server say to each other.

A request is a header followed by arrays, which travel straight from where they lie: first this
step's gradients, then the keys of the next, each in table order. The reply is a header, then the
weights in table order. Gradients need no keys: they belong to the rows of the last pull, whose
numbers the server has kept.

Ranks are numbered within the team: workers first, then servers.
"""

from enum import IntFlag

import numpy as np

ABSENT = -1


class Flag(IntFlag):
    STEP = 1  # a step has ended: its gradients follow
    TRAIN = 2  # the pull is for training: make missing rows
    TURN = 4  # hand out the next batch number
    FLUSH = 8  # reply once every worker has flushed
    STOP = 16  # the worker asks nothing more until the server serves again


class Header:
    """`pushed` and `pulled` hold each table's number of rows (weights if dense), or ABSENT."""

    def __init__(self, tables: int) -> None:
        self.array = np.zeros(3 + 2 * tables, np.float64)  # it holds whole numbers exactly

    def write(
        self, flags: int, samples: int, lr_scale: float, pushed: list[int], pulled: list[int]
    ) -> None:
        self.array[:] = [lr_scale, flags, samples, *pushed, *pulled]

    def read(self) -> tuple[Flag, int, float, list[int], list[int]]:
        flags, samples, *counts = map(int, self.array[1:].tolist())
        tables = len(counts) // 2
        return Flag(flags), samples, float(self.array[0]), counts[:tables], counts[tables:]
