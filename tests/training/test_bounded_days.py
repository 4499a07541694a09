"""Counts and ages of a bounded table go on from one day's training to the next."""

import numpy as np
import pytest
import torch

import psbench
import psbench.torch
from data.reading import key
from helpers import saved_tables


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = psbench.torch.EmbeddingBag(1)

    def forward(self, batch):
        return self.bag(*batch[1:]).flatten()


def task(shape):
    model = Linear()
    return psbench.torch.Task(model, optimizer=torch.optim.Adagrad(model.parameters(), 0.1))


@pytest.mark.parametrize("model", ["fm", f"{__name__}:task"])
def test_rows_come_and_go_over_the_days(desk, model):
    """A day is one update, and one shrink."""
    days, own = ["abc", "abd", "acd", "ad"], model if ":" in model else None
    flags = {"admit_after": 2, "expire_after": 1}
    for number, (shops, kept) in enumerate(zip(days, ["", "ab", "ad", "ad"], strict=True)):
        path = desk.write(f"{number}.csv", label=np.arange(2 * len(shops)) % 2, shop=shops * 2)
        desk.train(path, f"m{number}", model=model, test_data=path, **flags)
        flags = {"init_from": (folder := desk.folder / f"m{number}")}
        served = psbench.load(folder, model=own).predict([{"shop": shop} for shop in shops * 2])
        assert served == pytest.approx(desk.predict(path, folder.name, model=own), rel=1e-4)
        if number:
            [keys] = [t[1] for name, t in saved_tables(folder).items() if name.endswith("rows")]
            assert set(keys.tolist()) == {key(0, shop) for shop in kept}
    assert "1 expired rows" in desk.said
