import csv

import numpy as np
import pytest

from helpers import quiet
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train


class Desk:
    """Files, trainings and predictions in one folder, and all that they said."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.said = cluster, folder, ""

    def write(self, name, **columns):
        with (self.folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return str(self.folder / name)

    def train(self, data, into="model", progress=quiet, **flags):
        def heard(doing, done):
            self._hear(doing, done)
            progress(doing, done)

        given = {"strategy": "single", "threads": 1, "device": "cpu", "data": data}
        return train(self.cluster, given | {"checkpoint": self.folder / into} | flags, heard)

    def predict(self, data, checkpoint="model", column=None, **flags):
        out = self.folder / "predicted.csv"
        asked = InferSettings(checkpoint=self.folder / checkpoint, data=data, out=out, **flags)
        infer(self.cluster, asked, self._hear)
        with out.open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        if column:
            return [row[column] for row in rows]
        return np.array([float([*row.values()][-1]) for row in rows])

    def _hear(self, doing, done):
        self.said += f"{doing}\n"


@pytest.fixture
def desk(cluster, tmp_path):
    return Desk(cluster, tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
