"""CTR tables under every registered strategy, on however many ranks this runs."""

import numpy as np
import pytest

from helpers import placed_or_skip, small_plan
from psbench.bench.checks import check
from psbench.bench.checks.tables import assemble
from psbench.errors import InputError
from psbench.runtime.loop import train, turns
from psbench.runtime.placement import Session, run_job
from psbench.strategies import STRATEGIES

pytestmark = pytest.mark.mpi
SYNCHRONOUS = [name for name, kind in STRATEGIES.items() if kind.synchronous]


def one_epoch(cluster, backend, name, **settings):
    """A job, the work that trains it on every row once, and those rows."""
    plan = small_plan(cluster, backend, table="ctr", batch_size=13, **settings)
    placement, model = placed_or_skip(plan, STRATEGIES[name]), plan.model()

    def work(strategy):
        bounds = turns(strategy, 0, len(plan.dataset.train), placement.global_batch)
        train(strategy, model, (plan.dataset.samples(*batch, backend) for batch in bounds))

    return plan.job(placement, model, seed=0), work, plan.dataset.train


def counts_by_key(rows):
    labels = np.repeat(rows.labels, np.diff(rows.offsets[:: rows.slots]))
    keys = rows.keys.astype(int)
    return np.column_stack([np.bincount(keys), np.bincount(keys, labels)])


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("compress", [None, "bf16", "topk:0.1"])
def test_tables_count_every_show_and_click(cluster, backend, name, compress):
    job, work, rows = one_epoch(cluster, backend, name, compress=compress)
    tables = assemble(job, run_job(STRATEGIES[name], job, work, keep=True)[1])
    if cluster.rank == 0:
        counts, expected = tables["rows"].weights[:, :2], counts_by_key(rows)
        if STRATEGIES[name].racy:
            assert (counts <= expected).all()
            assert counts.sum() > expected.sum() / 2
        else:
            np.testing.assert_array_equal(counts, expected)
        assert tables["rows"].weights[:, 3:].any()


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_shrink_decays_each_row_once_and_training_goes_on(cluster, backend, name):
    job, work, _ = one_epoch(cluster, backend, name, show_decay=0.5, delete_threshold=12.01)

    def rows_of(session):
        held = session.holding.store.contents() if session.holding else {}
        whole = assemble(job, held)
        cluster.everyone.barrier()
        return whole.get("rows")

    with Session(STRATEGIES[name], job) as session:
        session.run(work)
        before = rows_of(session)
        session.shrink()
        shrunk = rows_of(session)
        session.run(work)
        after = rows_of(session)
    if cluster.rank == 0:
        show, click = before.weights[:, :2].T / 2
        stays = 0.1 * (show - click) + click > 12.01
        assert 0 < stays.sum() < len(stays)
        np.testing.assert_array_equal(shrunk.keys, before.keys[stays])
        np.testing.assert_array_equal(shrunk.weights, before.weights[stays] * [0.5, 0.5, *[1] * 5])
        np.testing.assert_array_equal(after.keys, before.keys)


@pytest.mark.parametrize("name", SYNCHRONOUS)
@pytest.mark.parametrize(("model", "cvm"), [("logistic", "on"), ("deepfm", "off"), ("dlrm", "on")])
def test_ctr_tables_equal_serial(cluster, backend, name, model, cvm):
    plan = small_plan(cluster, backend, table="ctr", model=model, cvm=cvm)
    verdict = check(plan, placed_or_skip(plan, STRATEGIES[name]))
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize("name", SYNCHRONOUS)
@pytest.mark.parametrize("column", [1, 2, 3], ids=["click", "w", "x"])
def test_losing_one_column_of_a_push_fails_the_check(cluster, backend, name, column):
    class Lossy(STRATEGIES[name]):
        steps = 0

        def commit(self, push):
            self.steps += 1
            if self.steps == 3:  # the last, so that no other table shows it
                push.grads["rows"][:, column] = 0
            super().commit(push)

    plan = small_plan(cluster, backend, table="ctr")
    verdict = check(plan, placed_or_skip(plan, Lossy))
    assert not verdict.passed
    assert "table 'rows'" in verdict.detail


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cvm": "off"}, "--cvm describes CTR rows: add --table ctr"),
        ({"table": "ctr", "sparse_optimizer": "ftrl"}, "drop --sparse-optimizer"),
        ({"table": "ctr", "show_decay": 1.5}, "--show-decay is 1.5"),
    ],
)
def test_settings_that_cannot_apply_are_refused(cluster, backend, settings, message):
    with pytest.raises(InputError, match=message):
        small_plan(cluster, backend, **settings)
