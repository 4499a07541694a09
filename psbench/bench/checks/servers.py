"""What asynchronous servers must do while workers run freely, before any flush.

Replay: each server's updates, made again from the same pushes on the reference kernels, must give
its weights and optimizer state, and every pull must have read one of the states on the way.

Lead: with one worker held back, the others reach the bound on staleness and never pass it. Each
worker counts its steps in a row of its own, so a pull shows how far everyone has got without
asking the server's own bookkeeping.

Row age: a worker that keeps rows must read what the servers held fewer steps ago than its bound,
and its gradients must reach them as soon. Rows count steps here too.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain, product

import numpy as np

from psbench.bench.checks.ledger import STEPS, Script, scripted_pulls, take_step, untrained
from psbench.bench.checks.tables import Mismatch, assemble, for_checking
from psbench.cluster.clock import clock
from psbench.runtime.placement import Placement, Session, run_job
from psbench.strategies.base import Job, Pull, Strategy
from psbench.tables.keys import dense_parts
from psbench.tables.optimizers import Optimizer, OptimizerOptions
from psbench.tables.spec import Contents, Push, TableSpec
from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of

_LARGEST_BOUND = 16  # a larger one is the same code, and only takes longer to reach
_ROW_BOUND = 4
_PATIENCE_S = 10.0
_TEMPTATION_S = 0.1  # time for a worker to pass the bound, if it can
_close = partial(np.isclose, rtol=1e-9, atol=1e-12)


def check_replay(settings: OptimizerOptions, placement: Placement) -> str:
    placement = for_checking(_as_servers_see_it(placement), interval=1)
    team, kind = placement.team, placement.kind
    script = Script(len(team.roles.workers))
    dense = Optimizer(name=settings.optimizer, lr=0.1)
    sparse = replace(dense, name=settings.sparse_optimizer or dense.name)
    tables = [replace(t, optimizer=sparse if t.sparse else dense) for t in script.tables("float64")]
    job = placement.job(tables, script.initial)

    def work(strategy: Strategy) -> dict[str, list[Array]]:
        steps = [take_step(strategy, *step) for step in scripted_pulls(strategy, script)]
        strategy.flush()
        return {n: strategy.workers.gather(np.stack([s[n] for s in steps])) for n in steps[0]}

    with Session(kind, job) as session:
        reads = session.run(work)
        actual = assemble(job, session.holding.store.contents() if session.holding else {})
        order = list(session.server.order) if session.server else None
    orders = placement.cluster.everyone.allgather(order)
    if not (placement.is_first_worker and reads):
        return ""
    # A strategy's own `fetch` may mix rows of many ages.
    ahead = session.strategy.lookahead - 1 if session.strategy else 0
    ages = {
        name: None
        if kind.fetch is not Strategy.fetch or (name == "dense" and kind.delays_dense)
        else ahead
        for name in reads
    }
    for shard, server in enumerate(team.roles.servers):
        pushes = list(chain.from_iterable(orders[server]))
        steps = sorted(worker for worker, count in pushes for _ in range(count))
        if steps != sorted([*range(len(team.roles.workers))] * STEPS) or not all(
            n for _, n in pushes
        ):
            raise Mismatch(
                f"replay, all tables: the pushes on server {shard} do not stand for each worker's "
                f"{STEPS} steps, once each"
            )
        _replay(job, script, shard, orders[server], actual, reads, ages)
    return "weights, state and every read equal a replay in each server's order"


def _replay(
    job: Job,
    script: Script,
    shard: int,
    order: list[list[tuple[int, int]]],
    actual: dict[str, Contents],
    reads: dict[str, list[Array]],
    ages: dict[str, int | None],
) -> None:
    """A read must include its worker's pushes, but for the last `age`. Without one, each of its
    rows may be from any moment."""
    store, shards = untrained(job, script), len(job.team.roles.servers)
    history = [store.contents()]

    def equal(name: str, keys: Array, rows: Array, part: str, tables: dict[str, Contents]) -> Array:
        """For each of these rows that this server holds, whether it is as in `tables`."""
        own = shard_of(mix(keys), np.uint64(shards)) == shard
        if name == "dense":
            own = dense_parts(store.dense[name].spec, shards)[shard]
        places = np.searchsorted(tables[name].keys, keys[own])
        return np.all(_close(rows[own], getattr(tables[name], part)[places]), axis=1)

    def require_sound_reads(worker: int, step: int, keys: Array) -> None:
        for name, age in ages.items():
            wanted = history[0][name].keys if name == "dense" else keys
            first = 0 if age is None else ([0] * (1 + age) + own_states[worker])[-1 - age]
            read = partial(equal, name, wanted, reads[name][worker][step], "weights")
            by_state = np.array([read(tables) for tables in history[first:]])
            mixes = age is None and name != "dense"
            if not (by_state.any(axis=0).all() if mixes else any(map(np.all, by_state))):
                raise Mismatch(f"replay, table {name!r}: a pull read weights that it should not")

    # By worker: its steps so far, and the state that each of its pushes left the server in.
    steps, own_states = Counter[int](), defaultdict[int, list[int]](list)
    for update in order:
        pushes = []
        for place, (worker, count) in enumerate(update, start=1):
            own = [script.push(worker, steps[worker] + step) for step in range(count)]
            for step, (keys, _) in enumerate(own, start=steps[worker]):
                require_sound_reads(worker, step, keys)
            pushes.append(_summed(own))
            steps[worker] += count
            own_states[worker].append(len(history) - (place < len(update)))
        store.apply_mean(pushes)
        history.append(store.contents())
    for (name, table), part in product(actual.items(), ("weights", "state")):
        if not equal(name, table.keys, getattr(table, part), part, history[-1]).all():
            raise Mismatch(f"replay, table {name!r}: server {shard} ended with other {part}")


def _summed(steps: list[tuple[Array, dict[str, Array]]]) -> tuple[Push, dict[str, Array]]:
    """One push for these steps of the script, and the keys of its rows."""
    keys, inverse = np.unique(np.concatenate([keys for keys, _ in steps]), return_inverse=True)
    grads = {"dense": np.sum([own["dense"] for _, own in steps], axis=0)}
    for name in steps[0][1].keys() - grads.keys():
        by_occurrence = np.concatenate([own[name] for _, own in steps])
        grads[name] = np.zeros((len(keys), by_occurrence.shape[1]))
        np.add.at(grads[name], inverse, by_occurrence)
    return Push(grads, samples=1, lr_scale=1.0), dict.fromkeys(grads, keys)


def check_lead(placement: Placement) -> str:
    bound = min(placement.options.get("staleness", _LARGEST_BOUND), _LARGEST_BOUND)
    options = {**for_checking(placement, interval=1).options, "staleness": bound}
    placement = replace(_as_servers_see_it(placement), options=options)
    job = placement.job([TableSpec(name="steps", sparse=True, width=1)], {})

    def work(strategy: Strategy) -> int:
        rank, lead = strategy.workers.rank, 0
        if rank == 0:
            deadline = clock.now_s() + _PATIENCE_S
            while clock.now_s() < deadline:
                pull, steps, _ = _steps(strategy)
                pull.close()
                if (steps[1:] > bound).all():
                    break
                clock.sleep(0.005)
            clock.sleep(_TEMPTATION_S)
        for step in range(bound + 3):
            pull, steps, places = _steps(strategy)
            lead = max(lead, step - int(steps.min()))
            _count_step(strategy, pull, places[rank])
        strategy.flush()
        return max(strategy.workers.allgather(lead))

    lead, _ = run_job(placement.kind, job, work)
    if len(placement.team.roles.workers) == 1:
        return "a lone worker cannot lead"
    if lead is not None and lead != bound:
        raise Mismatch(f"a worker led the slowest by {lead} steps, where the bound is {bound}")
    return f"a worker reached the bound of {bound} steps and none passed it"


def check_row_age(placement: Placement) -> str:
    placement = for_checking(_as_servers_see_it(placement), interval=_ROW_BOUND)
    bound = placement.kind.row_bound(placement.options) or 1
    job = placement.job([TableSpec(name="steps", sparse=True, width=1)], {})

    def work(strategy: Strategy) -> int:
        rank, held, oldest = strategy.workers.rank, [], 0
        trained = 2 * bound + 2  # its row then goes unused, with gradients still to send
        for step in range(trained + bound + 1):
            direct, on_servers, _ = _steps(strategy, train=False)
            direct.close()
            held.append(on_servers)
            oldest = max(oldest, step - int(on_servers[rank]) if on_servers[rank] < trained else 0)
            if step >= trained:
                unused = np.array([strategy.workers.size], np.uint64)
                pull = strategy.pull({"steps": strategy.backend.to_device(unused)})
                _count_step(strategy, pull, None)
            else:
                pull, read, places = _steps(strategy)
                oldest = max(oldest, sum(bool((read < then).any()) for then in held))
                _count_step(strategy, pull, places[rank])
        strategy.flush()
        return max(strategy.workers.allgather(oldest))

    oldest, _ = run_job(placement.kind, job, work)
    if oldest is not None and oldest != bound - 1:
        raise Mismatch(
            f"a kept row or its gradient was {oldest} steps old, where a bound of {bound} should "
            f"give {bound - 1}"
        )
    return f"no kept row or gradient got as old as a bound of {bound} steps"


def _steps(strategy: Strategy, train: bool = True) -> tuple[Pull, Array, Array]:
    """A pull, each worker's applied steps, and where its row lies in the pull."""
    backend, keys = strategy.backend, np.arange(strategy.workers.size, dtype=np.uint64)
    pull = strategy.pull({"steps": backend.to_device(keys)}, train)
    values, places = map(backend.to_host, pull.wait().rows["steps"])
    return pull, values[places, 0], places


def _count_step(strategy: Strategy, pull: Pull, place: int | None) -> None:
    """End a step that adds one to this row of the pull, if any."""
    grads = np.zeros(pull.wait().rows["steps"].values.shape, np.float32)
    if place is not None:
        grads[place] = -1
    strategy.push({"steps": strategy.backend.to_device(grads)}, pull, samples=1)
    strategy.end_step()


def _as_servers_see_it(placement: Placement) -> Placement:
    return replace(placement, team=placement.team.leaders or placement.team)
