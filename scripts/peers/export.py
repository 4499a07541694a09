"""The workloads, written once: as psbench reads them, and as arrays or text for the peers."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from job import SLOTS, Rows

from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, generate


def _generated(folder: Path, workload: str, samples: int) -> tuple[Dataset, list[np.ndarray]]:
    """Also the row numbers of its training keys, and of its test keys."""
    folder.mkdir()
    generate(folder, WORKLOADS[workload], samples, validation_rows=0, seed=0)
    dataset = Dataset.open(folder)
    keys = np.concatenate([dataset.train.keys, dataset.test.keys])
    distinct, ids = np.unique(keys, return_inverse=True)
    np.save(folder / "table-rows.npy", len(distinct))
    return dataset, np.split(ids, [len(dataset.train.keys)])


def sparse(folder: Path, samples: int) -> Dataset:
    """The same ids in Vowpal Wabbit's text and in LIBSVM's."""
    dataset, numbers = _generated(folder, "sparse", samples)
    for part, ids in zip(("train", "test"), numbers, strict=True):
        rows = getattr(dataset, part)
        bounds = pairwise((rows.offsets[:: rows.slots] - rows.offsets[0]).tolist())
        with (folder / f"{part}.vw").open("w") as vw, (folder / f"{part}.svm").open("w") as svm:
            for label, (start, stop) in zip(rows.labels.tolist(), bounds, strict=True):
                own = list(map(str, ids[start:stop].tolist()))
                print(1 if label else -1, "|", " ".join(own), file=vw)
                print(int(label), ":1 ".join(own) + ":1", file=svm)
    return dataset


def ctr(folder: Path, samples: int) -> Dataset:
    dataset, numbers = _generated(folder, "ctr", samples)
    train_ids, test_ids = (ids.reshape(-1, SLOTS) for ids in numbers)
    parts = {
        "train": Rows(train_ids, dataset.train.dense, dataset.train.labels),
        "test": Rows(test_ids, dataset.test.dense, dataset.test.labels),
    }
    for part, rows in parts.items():
        for name, array in rows._asdict().items():
            np.save(folder / f"{part}-{name}.npy", array)
    return dataset


EXPORTS = {"ctr": ctr, "sparse": sparse}
