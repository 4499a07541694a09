"""The one training loop, and the frame in which workers and servers run a job."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from psbench.data.batch import Batch
from psbench.errors import CannotRunError
from psbench.models.base import Model
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Contents
from psbench_kernels import Array

Outcome = TypeVar("Outcome")


def train(strategy: Strategy, model: Model, batches: Iterable[Batch]) -> None:
    meter = strategy.meter
    meter.enter("pull")
    for batch in batches:
        params = strategy.pull(model.keys(batch))
        meter.enter("compute")
        _, grads = model.gradients(params, batch)
        meter.enter("push")
        strategy.push(grads, samples=len(batch))
        strategy.end_step()
        meter.enter("pull")
    strategy.flush()
    strategy.backend.synchronize()
    meter.enter(None)


def turns(
    strategy: Strategy, start: int, stop: int, global_batch: int
) -> Iterator[tuple[int, int]]:
    """This worker's batches of the samples from `start` to `stop`, each as its bounds.

    Over all workers, they cover each sample exactly once.
    """
    parts = strategy.workers.size if strategy.synchronous else 1
    while True:
        update, part = divmod(strategy.next_turn(), parts)
        first = start + update * global_batch
        if first >= stop:
            return
        size = min(global_batch, stop - first)
        yield first + size * part // parts, first + size * (part + 1) // parts


def predict(strategy: Strategy, model: Model, rows: Batch, batch_size: int) -> Array:
    """Collective. The logits of this worker's rows, on the host. It changes no table."""
    logits = np.empty(len(rows), np.float32)
    for start in range(0, len(rows), batch_size):
        batch = rows.slice(start, min(start + batch_size, len(rows)))
        params = strategy.pull(model.keys(batch), train=False)
        logits[start : start + len(batch)] = strategy.backend.to_host(model.logits(params, batch))
    strategy.flush()
    return logits


def run_job(
    kind: type[Strategy], job: Job, work: Callable[[Strategy], Outcome], keep: bool = False
) -> tuple[Outcome | None, dict[str, Contents]]:
    """Play this rank's role: workers call `work`, while servers serve them.

    Returns what `work` returned and, if `keep`, the tables that this rank ended with.
    """
    if job.team.members is None:
        return None, {}
    if job.team.workers is None:
        server = kind.server(job)
        server.serve()
        return None, server.contents() if keep else {}
    strategy = kind(job)
    try:
        outcome = work(strategy), strategy.contents() if keep else {}
    except CannotRunError:  # raised on all workers alike, so they can still close together
        strategy.close()
        raise
    strategy.close()
    return outcome
