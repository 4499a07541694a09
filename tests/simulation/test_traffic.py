"""What strategies do to spare a slow network changes no result, and does spare it."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from helpers import assert_passes, bare_job, measured, random_rows, small_plan
from psbench.bench.measure import measure
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.cluster.transport import Transport
from psbench.runtime.loop import held_back
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.backend import cpu_backend
from psbench.tables.spec import TableSpec
from strategies import test_pulls

SLOW = {"bandwidth": 1e5, "speed": 1000}  # so that only the links take time


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@pytest.mark.parametrize("name", ["ps-sync", "hybrid"])
def test_rows_in_pieces_give_the_same_weights_sooner(monkeypatch, name, optimizer):
    def work(cluster):
        rows = random_rows(600, ids=5000)
        sizes = {"model": "fm", "width": 16, "batch_size": 100, "optimizer": optimizer}
        plan = small_plan(cluster, cpu_backend(), rows, samples=6000, **sizes)
        assert_passes(plan, name)
        return measured(plan, name).curve[-1]

    in_pieces = simulate(Hardware(nodes=4, **SLOW), work)[0]
    monkeypatch.setattr("psbench.ps.client.row_piece_count", lambda *_: 1)
    whole = simulate(Hardware(nodes=4, **SLOW), work)[0]
    assert in_pieces.loss == whole.loss
    assert in_pieces.seconds < 0.8 * whole.seconds  # simulated, and all of it on the wire


@pytest.mark.parametrize("name", ["ps-sync", "allreduce"])
def test_stops_for_evaluation_cost_no_time_on_the_wire(monkeypatch, name):
    monkeypatch.setattr("psbench.ps._LEAST_PIECE_BYTES", 1024)

    def work(cluster):
        plan = small_plan(cluster, cpu_backend(), model="deepfm", global_batch=24, batch_size=None)
        placement = plan.place(name, STRATEGIES[name])
        stops = [96], [24, 48, 72, 96]
        return [measure(plan, placement, plan.model(), own, 0).seconds for own in stops]

    unbroken, stopped = simulate(Hardware(nodes=2, spare_nodes=2, **SLOW), work)[0]
    assert stopped == pytest.approx(unbroken, rel=0.1)  # simulated


@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_a_pull_from_ahead_keeps_the_bound_on_the_lead(staleness):
    def work(cluster):
        tables = [TableSpec(name="steps", sparse=True, width=1)]
        job = bare_job(cluster, cpu_backend(), "ps-ssp", tables, staleness=staleness, pull_ahead=3)

        def count(strategy):
            keys, lead = np.arange(strategy.workers.size, dtype=np.uint64), 0
            pulls = (strategy.pull({"steps": keys}) for _ in range(12))
            for step, pull in enumerate(held_back(pulls, strategy)):
                values, places = pull.wait().rows["steps"]
                lead, grads = max(lead, step - values.min()), np.zeros_like(values)
                grads[places[strategy.workers.rank]] = -1
                strategy.push({"steps": grads}, pull, samples=1)
                strategy.end_step()
            return lead

        return run_job(STRATEGIES["ps-ssp"], job, count)[0] or 0

    leads = [max(simulate(Hardware(nodes=4, schedule=seed), work)) for seed in range(5)]
    assert max(leads) == staleness


@pytest.mark.parametrize("model", ["fm", "mlp"])
@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_pulling_ahead_is_reported_as_staleness(model, ahead):
    def work(cluster):
        rows = random_rows(600, slots=3 * (model == "fm"))
        plan = small_plan(cluster, cpu_backend(), rows, model=model, pull_ahead=ahead)
        plan = replace(plan, dataset=replace(plan.dataset, test=rows))
        return measured(plan, "ps-async").servers[0].staleness_max

    assert simulate(Hardware(nodes=2), work)[0] == ahead


@pytest.mark.parametrize(("nodes", "each"), [(2, 3), (3, 2)])
def test_under_sharded_a_key_leaves_its_node_once(monkeypatch, nodes, each):
    keys, far = np.arange(300, dtype=np.uint64), []
    exchange = Transport.exchange

    def counting(self, *lanes, **meanwhile):
        ranks = self._comm.members.ranks
        for outgoing, *_ in (lane for lane in lanes if lane.outgoing.array.dtype == np.uint64):
            sizes = zip(ranks, outgoing.sizes, strict=True)
            far.extend(n for rank, n in sizes if rank // each != ranks[self.rank] // each)
        exchange(self, *lanes, **meanwhile)

    def work(cluster):
        job = bare_job(
            cluster, cpu_backend(), "sharded", [TableSpec(name="t", sparse=True, width=2)]
        )
        run_job(STRATEGIES["sharded"], job, lambda strategy: strategy.fetch({"t": keys}, True))

    def checked(cluster):
        for compress in (None, "bf16:rows"):
            assert_passes(small_plan(cluster, cpu_backend(), compress=compress), "sharded")

    simulate(Hardware(nodes=nodes, ranks_per_node=each), checked)
    monkeypatch.setattr(Transport, "exchange", counting)
    simulate(Hardware(nodes=nodes, ranks_per_node=each), work)
    assert sum(far) == (nodes - 1) * len(keys)


@pytest.mark.parametrize(
    ("name", "nodes", "each", "exchanges"),
    [("sharded", 3, 1, 2), ("sharded", 2, 2, 4), ("heter", 1, 3, 2), ("allreduce", 3, 1, 2)],
)
def test_a_step_is_one_round_whatever_the_tables(monkeypatch, name, nodes, each, exchanges):
    tables = [TableSpec(name=own, sparse=True, width=2) for own in "abc"]
    counted = mock.create_autospec(Transport.exchange, side_effect=Transport.exchange)
    monkeypatch.setattr(Transport, "exchange", counted)

    def steps(strategy):
        keys, calls = (dict.fromkeys("abc", np.uint64([n, 9])) for n in range(5)), []
        for pull in held_back(map(strategy.pull, keys), strategy):
            strategy.push({own: np.ones((2, 2), "f4") for own in "abc"}, pull, samples=1)
            strategy.end_step()
            strategy.workers.barrier()
            calls.append(counted.call_count)
            strategy.workers.barrier()
        return (calls[3] - calls[0]) / 3 / strategy.workers.size

    def work(cluster):
        job = bare_job(cluster, cpu_backend(), name, tables, pass_steps=5)
        return run_job(STRATEGIES[name], job, steps)[0]

    assert simulate(Hardware(nodes=nodes, ranks_per_node=each), work)[0] == exchanges


@pytest.mark.parametrize("name", [name for name, kind in STRATEGIES.items() if kind.synchronous])
def test_a_pull_from_ahead_has_every_step_that_ended_before_its_wait(name):
    def steps(strategy):
        keys, grads = {"t": np.uint64([7])}, {"t": np.ones((1, 1), "f4")}
        (second := strategy.pull(keys)).wait()
        first, late = strategy.pull(keys), strategy.pull(keys)
        strategy.push(grads, first, samples=1)
        strategy.end_step()  # the late pull's rows may come now
        if strategy.workers.rank == 0:  # and none come with a step that lacks some workers
            strategy.push(grads, second, samples=1)
        strategy.end_step()
        return late.wait().rows["t"].values.item()

    def work(cluster):
        job = bare_job(cluster, cpu_backend(), name, [TableSpec(name="t", sparse=True, width=1)])
        return run_job(STRATEGIES[name], job, steps)[0]

    assert simulate(Hardware(ranks_per_node=3), work)[0] == -2


@pytest.mark.parametrize("way", ["plain", "fetch"])
def test_relayed_pulls_may_come_in_any_order(way):
    def work(cluster):
        test_pulls.test_pulls_may_be_opened_awaited_and_pushed_in_any_order(
            cluster, cpu_backend(), "sharded", way
        )

    simulate(Hardware(nodes=2, ranks_per_node=2), work)
