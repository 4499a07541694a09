"""Running a library program inside a test, on however many ranks there are."""

from psbench import ServerDone
from psbench.strategies import STRATEGIES

SYNCHRONOUS = [name for name, kind in STRATEGIES.items() if kind.synchronous]


def on_workers(program, *arguments, **keywords):
    """What the program returns, or None on a server."""
    try:
        return program(*arguments, **keywords)
    except ServerDone:
        return None


def own_rows(worker, step, rows=12):
    """This worker's part of a step's rows. Parts are unequal, and in step 2 the first has all."""
    if step == 2:
        return slice(0, rows * (worker.index == 0))
    cuts = [round(rows * (index / worker.workers) ** 1.5) for index in range(worker.workers + 1)]
    return slice(cuts[worker.index], cuts[worker.index + 1])


def servers(cluster):
    return {"servers": 2} if cluster.size > 3 else {}
