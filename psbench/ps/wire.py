"""What a worker and a server say to each other.

A request is a header followed by arrays, which travel straight from where they lie: first this
step's gradients, then the keys of the next, each in table order. The reply is a header, then the
weights: sparse tables before dense ones, each by name. Gradients need no keys: they belong to the
rows of the last pull, whose numbers the server has kept.

Ranks are numbered within the team: workers first, then servers.
"""

from collections.abc import Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from psbench_kernels import Array

ABSENT = -1


class Flag(IntFlag):
    STEP = 1  # a step has ended: its gradients follow
    TRAIN = 2  # the pull is for training: make missing rows
    TURN = 4  # hand out the next batch number
    FLUSH = 8  # reply once every worker has flushed
    STOP = 16  # the worker asks nothing more until the server serves again
    TRADE = 32  # the keys are the push's own; reply with the rows that changed, and their keys
    AHEAD = 64  # dense gradients of a step that has not ended; there is no reply


class Request(NamedTuple):
    """A request's header. It travels as float64, which holds whole numbers exactly."""

    flags: Flag
    samples: int
    steps: int
    lr_scale: float
    # For each table, its number of rows (of weights, if dense), or ABSENT.
    pushed: list[int]
    pulled: list[int]
    terms: Sequence[float] = ()

    @staticmethod
    def blank(tables: int, terms: int) -> Array:
        return np.zeros(4 + 2 * tables + terms, np.float64)

    def write(self, header: Array) -> None:
        counts = self.flags, self.samples, self.steps, *self.pushed, *self.pulled
        header[: 1 + len(counts) + len(self.terms)] = self.lr_scale, *counts, *self.terms

    @classmethod
    def read(cls, header: Array, tables: int) -> "Request":
        values = header.tolist()
        flags, samples, steps, *counts = map(int, values[1 : 4 + 2 * tables])
        pushed, pulled, terms = counts[:tables], counts[tables:], values[4 + 2 * tables :]
        return cls(Flag(flags), samples, steps, values[0], pushed, pulled, terms)


def blank_reply(tables: int) -> Array:
    """A reply's header: the next turn, then for each table how many changed rows follow."""
    return np.zeros(1 + tables, np.int64)
