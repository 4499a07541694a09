"""The library on plain arrays: starting, state, and checkpoints of every version."""

import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from library.workers import on_workers
from psbench import ArrayWorker, InputError
from psbench.runtime.trees import decoded, encoded
from psbench.strategies import STRATEGIES

# Never write this again: later releases must open it.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "library-checkpoint-v1"
KEYS = np.array([0, 7, 2**64 - 1], np.uint64)


class Epoch:
    number = None

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


def worker_for(strategy, width=2, **keywords):
    weights = {"w": np.ones((2, width)), "b": np.zeros(())}
    keywords = {"optimizer": "adagrad", "lr": 0.5, "init_scale": 0, **keywords}
    return ArrayWorker(weights, {"rows": 2}, strategy=strategy, **keywords)


def one_step(worker):
    if worker.index == 0:
        worker.step({"w": np.full((2, 2), 3.0), "rows": (KEYS, np.full((3, 2), -2.0))})


@pytest.mark.mpi
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stored_checkpoint_loads_whole_under_every_strategy(cluster, strategy):
    def program():
        with worker_for(strategy) as worker:
            worker.register("epoch", epoch := Epoch())
            worker.rows("rows", np.array([99]))  # a load leaves nothing of before
            worker.load(VERSION_1)
            state = worker.get_state()
            assert worker.rows("rows", KEYS) == pytest.approx(0.5)
        assert (epoch.number, state["updates"]) == (3, 1)
        assert worker.weights["w"] == pytest.approx(0.5)
        assert state["optimizer"]["w/sum"] == pytest.approx(9)
        assert state["rows"]["rows"]["keys"].tolist() == KEYS.tolist()
        assert state["rows"]["rows"]["values"] == pytest.approx(np.array([[0.5, 0.5, 4, 4]] * 3))

    on_workers(program)


@pytest.mark.mpi
def test_a_failed_load_names_the_cause_and_loses_nothing(cluster, tmp_path):
    def program():
        with worker_for("ps-sync", width=3) as worker:
            with pytest.raises(InputError, match=r"w is \(2, 2\) in the saved state, but \(2, 3\)"):
                worker.load(VERSION_1)
            with pytest.raises(InputError, match="no checkpoint"):
                worker.load(tmp_path)
            worker.step({"b": np.ones(())})
        assert (worker.weights["b"], worker.weights["w"].min()) == (pytest.approx(-0.5), 1)

    on_workers(program)


@pytest.mark.mpi
def test_all_wait_for_a_late_first_worker_and_get_its_weights(cluster):
    def program():
        time.sleep(0.3 * (cluster.rank == 0))
        weights = {"w": np.full(3, 10.0 + cluster.rank)}
        with ArrayWorker(weights, strategy="ps-async", lr=1.0) as worker:
            worker.step({"w": np.ones(3)})
        assert worker.weights["w"].tolist() == [10 - worker.workers] * 3

    on_workers(program)


@pytest.mark.mpi
def test_communicators_train_apart(cluster):
    half = cluster.everyone.comm.Split(cluster.rank % 2)
    with ArrayWorker({"w": np.zeros(1)}, lr=1.0, comm=half) as worker:
        worker.step({"w": np.full(1, cluster.rank % 2 + 1.0)})
    assert (worker.workers, worker.weights["w"][0]) == (half.size, -(cluster.rank % 2 + 1))


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(LEAVES, lambda t: st.lists(t) | st.tuples(t, t) | st.dictionaries(LEAVES, t)))
def test_registered_state_comes_back_as_it_was(tree):
    assert decoded(encoded(tree)) == tree


def test_state_that_would_need_pickling_is_refused_by_name():
    with pytest.raises(InputError, match="state/schedule, a function"):
        encoded({"schedule": lambda: 0})
