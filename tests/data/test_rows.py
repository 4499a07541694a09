import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from helpers import random_rows, write_table
from psbench.data import metrics
from psbench.data.dataset import Dataset, map_rows, write_rows
from psbench.data.generated import WORKLOADS, generate
from psbench.data.prepare import prepared
from psbench.data.source import DataOptions
from psbench.runtime.plan import load_dataset
from psbench.runtime.settings import Settings
from psbench.tables.backend import reference_backend


def as_lists(batch):
    offsets = np.arange(len(batch.keys) + 1) if batch.offsets is None else batch.offsets
    bags = [bag.tolist() for bag in np.split(batch.keys, offsets[1:] - offsets[0])]
    return [
        (batch.labels[row], batch.dense[row].tolist(), bags[row * batch.slots :][: batch.slots])
        for row in range(len(batch))
    ]


@given(
    ragged=st.booleans(), slots=st.integers(0, 3), start=st.integers(0, 30), size=st.integers(0, 25)
)
def test_the_stream_goes_through_the_rows_again_and_again(ragged, slots, start, size):
    rows = random_rows(12, slots=slots, ragged=ragged).slice(2, 11)
    dataset, expected = Dataset(train=rows, validation=rows, test=rows), as_lists(rows) * 7
    assert (
        as_lists(dataset.samples(start, start + size, reference_backend()))
        == expected[start : start + size]
    )


@pytest.mark.parametrize("shape", [{}, {"ragged": False}, {"slots": 0}, {"features": 0}])
def test_stored_rows_come_back_whole(tmp_path, shape):
    rows = random_rows(10, **shape)
    write_rows(tmp_path / "rows", [rows.slice(0, 3), rows.slice(3, 3), rows.slice(3, 10)])
    assert as_lists(map_rows(tmp_path / "rows")) == as_lists(rows)


@given(st.lists(st.tuples(st.booleans(), st.integers(-4, 4)), max_size=30))
def test_metrics_agree_with_scikit_learn(pairs):
    labels, logits = np.array([(0, 1), (1, 1), *pairs], np.float32).T
    assert metrics.auc(labels, logits) == pytest.approx(roc_auc_score(labels, logits))
    chances = 1 / (1 + np.exp(-logits.astype(float)))
    assert metrics.log_loss(labels, logits) == pytest.approx(log_loss(labels, chances))


@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(-2, 2), st.integers(0, 3), st.integers(0, 3)),
        max_size=40,
    )
)
def test_weighted_and_grouped_metrics_agree_with_scikit_learn(rows):
    labels, logits, groups, weights = np.array([(0, 1, 0, 1), (1, 0, 0, 2), *rows], float).T
    expected = roc_auc_score(labels, logits, sample_weight=weights)
    assert metrics.auc(labels, logits, weights) == pytest.approx(expected)
    expected = log_loss(labels, 1 / (1 + np.exp(-logits)), sample_weight=weights)
    assert metrics.log_loss(labels, logits, weights) == pytest.approx(expected)
    each = [own for n in range(4) if len({*labels[own := (groups == n) & (weights > 0)]}) == 2]
    aucs = [roc_auc_score(labels[own], logits[own], sample_weight=weights[own]) for own in each]
    expected = np.average(aucs, weights=[weights[own].sum() for own in each])
    assert metrics.group_auc(labels, logits, groups, weights) == pytest.approx(expected)


def test_metrics_are_undefined_not_wrong():
    assert metrics.auc(np.ones(2), np.arange(2.0)) is None
    assert metrics.auc(np.arange(2.0), np.array([0, np.nan])) is None
    assert metrics.log_loss(np.arange(2.0), np.array([0, np.inf])) is None


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_follow_their_seed_and_can_be_learned(tmp_path, name):
    datasets = []
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        (tmp_path / folder).mkdir()
        generate(tmp_path / folder, WORKLOADS[name], rows=20, validation_rows=5, seed=seed)
        datasets.append(Dataset.open(tmp_path / folder))
    first, again, other = datasets
    assert as_lists(first.train) == as_lists(again.train) != as_lists(other.train)
    assert (len(first.train), len(first.validation)) == (20, 5)
    assert 0.75 < first.best_auc < 0.9


def test_a_file_is_split_in_order_and_scaled_by_its_training_rows(tmp_path):
    path = write_table(tmp_path / "table.csv", 100)
    path.write_text(path.read_text().rsplit("\n", 2)[0] + "\n1,1.5e30,city1\n")
    labels = [float(line[0]) for line in path.read_text().splitlines()[1:]]
    with prepared(DataOptions(data=str(path))) as folder:
        dataset = Dataset.open(folder).setting_aside(8)
    assert dataset.test.labels.tolist() == labels[80:]
    assert (len(dataset.train), len(dataset.validation)) == (72, 8)
    shuffled = [*dataset.train.labels, *dataset.validation.labels]
    assert shuffled != labels[:80]
    assert sum(shuffled) == sum(labels[:80])
    dense = np.concatenate([dataset.train.dense, dataset.validation.dense])
    assert (dense.mean(), dense.std()) == pytest.approx((0, 1), abs=1e-5)


def test_rows_beyond_one_chunk_are_all_kept_mixed_and_scaled_alike(tmp_path, monkeypatch):
    path = tmp_path / "sorted.txt"
    path.write_text(
        "".join(
            f"label:{int(i >= 400)} dense:{i} " + f"a:{i} " * (i % 3) + "\n" for i in range(1000)
        )
    )
    datasets = []
    for chunk_bytes in (1 << 20, 4000):
        monkeypatch.setattr("psbench.data.dataset._CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr("psbench.data.prepare._RUNS_PER_CHUNK", 40)
        with prepared(DataOptions(data=str(path), cache_dir=f"{tmp_path}/{chunk_bytes}")) as folder:
            datasets.append(Dataset.open(folder))
    whole, chunked = datasets
    assert sorted(as_lists(chunked.train)) == sorted(as_lists(whole.train))
    assert (as_lists(chunked.test), chunked.crc32) == (as_lists(whole.test), whole.crc32)
    assert 0.25 < chunked.train.labels[:100].mean() < 0.75


def test_max_rows_and_eval_rows_bound_the_rows(cluster, tmp_path):
    path = str(write_table(tmp_path / "table.csv", 100))
    for settings, expected in [
        ({"data": path, "max_rows": 50, "epochs": 1}, (40, 7)),
        ({"data": path, "max_rows": 50, "epochs": 1, "test_data": path}, (50, 7)),
        ({"workload": "dense", "samples": 20}, (20, 7)),
    ]:
        dataset = load_dataset(cluster, Settings(eval_rows=7, **settings))
        assert (len(dataset.train), len(dataset.test)) == expected
