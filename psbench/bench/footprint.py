"""How much memory a strategy's tables will take, worked out before they are filled."""

from collections import Counter

from psbench.bench.overlap import count_keys, held_row_bytes
from psbench.bench.plan import Entrant, Plan
from psbench.errors import CannotRunError
from psbench.strategies.base import Job
from psbench.strategies.session import Session
from psbench.tables.backend import cpu_backend


def distinct_keys(plan: Plan) -> dict[str, int]:
    """Collective. By sparse table, how many keys a run meets."""
    everyone = plan.cluster.everyone
    return everyone.broadcast(everyone.together(lambda: {} if everyone.rank else _count(plan)))


def _count(plan: Plan) -> dict[str, int]:
    rows = plan.dataset.train
    stop = min(len(rows), plan.settings.samples or 0)
    counts = count_keys(plan.model(cpu_backend()), rows, [stop])[1]
    return {name: count for name, [count] in counts.items()}


def table_bytes(plan: Plan, entrant: Entrant, keys: dict[str, int]) -> int:
    """Collective. What the tables need in the fullest machine or GPU, without batches and buffers.

    Raises CannotRunError where that is more than is free.
    """
    cluster, backend = plan.cluster, entrant.backend
    job = plan.job(entrant, plan.model(backend), plan.settings.seed)
    sizes = {spec.name: held_row_bytes(spec) * keys.get(spec.name, 1) for spec in job.tables}
    roles, free_bytes = entrant.team.roles, backend.free_bytes()
    own_bytes, shortage = float(sum(sizes.values()) if entrant.team.members else 0), None
    if len(roles.workers + roles.servers) > 1:
        try:
            own_bytes = _held_bytes(entrant, job, sizes)
        except CannotRunError as error:
            shortage = str(error)
    if shortage := next(filter(None, cluster.everyone.allgather(shortage)), None):
        raise CannotRunError(shortage)
    host = cluster.places[cluster.rank].host
    memory = host if backend.on_host else entrant.devices.gpu_of[cluster.rank]
    ranks = cluster.everyone.allgather([memory, round(own_bytes), free_bytes])
    needs: Counter[str] = Counter()
    for name, size, _ in ranks:
        needs[name] += size
    for name, _, free in ranks:
        if needs[name] > free:
            raise CannotRunError(
                f"its tables would take about {needs[name] / 1e6:,.0f} MB of a machine or GPU with "
                f"{free / 1e6:,.0f} MB free. Use a smaller --width, or shard them over more nodes"
            )
    return max(needs.values())


def _held_bytes(entrant: Entrant, job: Job, sizes: dict[str, float]) -> float:
    """Only the strategy knows who holds what, so it is started, and stopped at once."""
    with Session(entrant.kind, job) as session:
        session.run(lambda strategy: None)
        if not (holding := session.holding):
            return 0.0
        held = holding.store.tables.keys() & sizes.keys()
        sharers = max(map(len, entrant.team.worker_nodes)) if holding.shared else 1
        return sum(sizes[name] / holding.shards.get(name, (0, 1))[1] for name in held) / sharers
