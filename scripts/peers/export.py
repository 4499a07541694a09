"""The `ctr` workload, written once: as psbench reads it, and as arrays for the peers."""

from pathlib import Path

import numpy as np
from job import SLOTS, Rows

from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, generate


def export(folder: Path, samples: int) -> Dataset:
    generate(folder, WORKLOADS["ctr"], samples, validation_rows=0, seed=0)
    dataset = Dataset.open(folder)
    keys = np.concatenate([dataset.train.keys, dataset.test.keys])
    distinct, ids = np.unique(keys, return_inverse=True)
    np.save(folder / "table-rows.npy", len(distinct))
    train_ids, test_ids = np.split(ids.reshape(-1, SLOTS), [samples])
    parts = {
        "train": Rows(train_ids, dataset.train.dense, dataset.train.labels),
        "test": Rows(test_ids, dataset.test.dense, dataset.test.labels),
    }
    for part, rows in parts.items():
        for name, array in rows._asdict().items():
            np.save(folder / f"{part}-{name}.npy", array)
    return dataset
