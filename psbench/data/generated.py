"""Workloads: generated rows whose labels come from a hidden model, so the best AUC is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from psbench.data.batch import Batch
from psbench.data.dataset import describe, map_rows, write_rows
from psbench.data.metrics import auc
from psbench_kernels import Array
from psbench_kernels.hashing import mix

_CHUNK_ROWS = 16_384


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: str
    samples: int  # by default, on up to 8 ranks
    batch_size: int = 1024
    test_rows: int = 16_384
    lr_factor: float = 1.0  # times the optimizer's default
    slots: int = 0
    ids_per_slot: int = 1
    skew: float = 1.1  # Zipf's exponent
    mean_keys_per_slot: int = 1  # 1 is exact; more is a Poisson mean
    features: int = 0
    # The standard deviations of the hidden logit's terms.
    key_signal: float = 0.0
    pair_signal: float = 0.0
    feature_signal: float = 0.0


WORKLOADS = {
    "ctr": Workload(
        model="deepfm",
        samples=393_216,
        slots=26,
        ids_per_slot=100_000,
        features=13,
        key_signal=1.5,
        pair_signal=0.3,
        feature_signal=0.3,
    ),
    "sparse": Workload(
        model="logistic",
        samples=196_608,
        lr_factor=2,
        slots=10,
        ids_per_slot=1_000_000,
        mean_keys_per_slot=10,
        key_signal=2.0,
    ),
    "dense": Workload(
        model="mlp",
        batch_size=32,
        samples=6_144,
        test_rows=1_024,
        lr_factor=0.05,
        features=32,
        feature_signal=2.0,
    ),
}


class HiddenModel:
    def __init__(self, workload: Workload, seed: int) -> None:
        self._workload, self._seed = workload, seed
        rng = np.random.default_rng([seed, 0])
        chances = np.arange(1, workload.ids_per_slot + 1) ** -workload.skew
        chances /= chances.sum()
        self._cumulative = np.cumsum(chances)
        # Centred, so that a few very common keys do not decide the share of positives.
        self._weights, self._factors = (
            values - (values @ chances)[:, None].astype(np.float32)
            for values in rng.standard_normal((2, workload.slots, len(chances)), np.float32)
        )
        direction = rng.standard_normal(workload.features)
        self._feature_weights = direction / np.linalg.norm(direction)

    def chunks(self, rows: int, stream: int) -> Iterator[tuple[Batch, Array]]:
        """Rows, with the hidden logits that their labels were drawn from."""
        rng = np.random.default_rng([self._seed, stream])
        for start in range(0, rows, _CHUNK_ROWS):
            yield self._chunk(min(_CHUNK_ROWS, rows - start), rng)

    def _chunk(self, rows: int, rng: np.random.Generator) -> tuple[Batch, Array]:
        workload, bags = self._workload, rows * self._workload.slots
        mean = workload.mean_keys_per_slot
        sizes = np.ones(bags, np.int64) if mean == 1 else rng.poisson(mean, bags)
        sample, slot = np.divmod(np.repeat(np.arange(bags), sizes), max(workload.slots, 1))
        ids = np.searchsorted(self._cumulative[:-1], rng.random(len(slot)))
        dense = rng.standard_normal((rows, workload.features), np.float32)

        keys_per_row = max(workload.slots * mean, 1)
        weights = np.bincount(sample, self._weights[slot, ids], rows)
        factors = self._factors[slot, ids]
        pairs = np.bincount(sample, factors, rows) ** 2 - np.bincount(sample, factors**2, rows)
        logits = (
            workload.key_signal * weights / keys_per_row**0.5
            + workload.pair_signal * pairs / (2**0.5 * keys_per_row)
            + workload.feature_signal * (dense @ self._feature_weights)
            - 1
        )
        batch = Batch(
            labels=(rng.logistic(size=rows) < logits).astype(np.float32),
            dense=dense,
            keys=mix((slot << 32 | ids).astype(np.uint64)),  # scattered, like a file's keys
            slots=workload.slots,
            offsets=None if mean == 1 else np.concatenate(([0], np.cumsum(sizes))),
        )
        return batch, logits


def generate(folder: Path, workload: Workload, rows: int, validation_rows: int, seed: int) -> None:
    """Write a data set with this many training and validation rows."""
    hidden = HiddenModel(workload, seed)
    train = hidden.chunks(rows + validation_rows, stream=1)
    write_rows(folder / "train", (batch for batch, _ in train))
    batches, logits = zip(*hidden.chunks(workload.test_rows, stream=2), strict=True)
    write_rows(folder / "test", batches)
    best_auc = auc(map_rows(folder / "test").labels, np.concatenate(logits))
    describe(folder, validation_rows=validation_rows, best_auc=best_auc)
