"""The one training loop."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.strategies.base import Strategy
from psbench_kernels import Array


def train(strategy: Strategy, model: Model, batches: Iterable[Batch]) -> None:
    meter = strategy.meter
    meter.enter("pull")
    for batch in _announced(strategy, model, batches) if strategy.pass_steps else batches:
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


def _announced(strategy: Strategy, model: Model, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same batches, with the strategy told each pass's keys beforehand."""
    remaining = iter(batches)
    while coming := list(islice(remaining, strategy.pass_steps)):
        strategy.announce([model.keys(batch) for batch in coming])
        yield from coming


def turns(
    strategy: Strategy, start: int, stop: int, global_batch: int
) -> Iterator[tuple[int, int]]:
    """This worker's batches of the samples from `start` to `stop`, each as its bounds.

    Over all workers, they cover each sample exactly once.
    """
    while True:
        update, part, parts = strategy.next_turn()
        first = start + update * global_batch
        if first >= stop:
            return
        size = min(global_batch, stop - first)
        yield first + size * part // parts, first + size * (part + 1) // parts


def predict(strategy: Strategy, model: Model, rows: Batch, batch_size: int) -> Array:
    """Collective. The logits of this worker's rows, on the host. It changes no table."""
    parts = []
    for start in range(0, len(rows), batch_size):
        batch = rows.slice(start, min(start + batch_size, len(rows))).on(strategy.backend)
        params = strategy.pull(model.keys(batch), train=False)
        parts.append(strategy.backend.to_host(model.logits(params, batch)).astype(np.float32))
    strategy.flush()
    return np.concatenate(parts or [np.empty(0, np.float32)])
