"""What every side shares: the model's numbers, the exported rows, and how a peer is called.

Peers import this in their own environment, which has no psbench.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SLOTS, FEATURES, WIDTH, HIDDEN = 26, 13, 16, (64, 32)
BATCH, LR, EPS, INIT_SCALE = 1024, 0.01, 1e-8, 0.01
RATES = {"deepfm": LR, "logistic": 2 * LR}  # as their workloads have them
WARM_UP_STEPS = 4

Setting = dict[str, Any]


class Rows(NamedTuple):
    ids: np.ndarray  # int64 [rows, SLOTS]: row numbers in one table, in place of psbench's keys
    dense: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Job:
    folder: Path
    samples: int
    seed: int

    def rows(self, part: str) -> Rows:
        return Rows(*(np.load(self.folder / f"{part}-{name}.npy") for name in Rows._fields))

    @property
    def table_rows(self) -> int:
        return int(np.load(self.folder / "table-rows.npy"))

    def turns(self, worker: int = 0, workers: int = 1) -> list[slice]:
        """One worker's batches. Over all workers, they cover each sample once."""
        starts = range(worker * BATCH, self.samples, workers * BATCH)
        return [slice(start, start + BATCH) for start in starts]

    def finish(self, seconds: float, outputs: np.ndarray) -> None:
        """Hand in a training's time, and what it then makes of the test rows."""
        done = len(list(self.folder.glob("result-*.npz")))
        np.savez(self.folder / f"result-{done}.npz", seconds=seconds, outputs=outputs)


def upstream_gradients() -> np.ndarray:
    """What the kernels get in place of a model's gradients, for every batch."""
    return np.random.default_rng(0).standard_normal((BATCH, SLOTS, WIDTH), np.float32)


def numbered_by_slot(ids: np.ndarray, table_rows: int) -> tuple[np.ndarray, list[int]]:
    """Each slot's ids counted from 0, and how many each has. No id is in two slots."""
    slot_of = np.full(table_rows, -1)
    slot_of[ids] = np.arange(SLOTS)
    numbers, sizes = np.empty(table_rows, np.int64), []
    for slot in range(SLOTS):
        own = np.flatnonzero(slot_of == slot)
        numbers[own] = np.arange(len(own))
        sizes.append(len(own))
    return numbers[ids], sizes


def serve(train: Callable[..., None]) -> None:
    """A peer's command line: FOLDER SAMPLES SEED SETTINGS. It trains once for each setting."""
    folder, samples, seed, settings = sys.argv[1:]
    for setting in json.loads(settings):
        train(Job(Path(folder), int(samples), int(seed)), **setting)
