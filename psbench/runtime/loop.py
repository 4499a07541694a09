"""The one training loop, and its counterpart that only predicts."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import repeat
from typing import TypeVar

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.strategies.base import Strategy
from psbench_kernels import Array

Step = TypeVar("Step")

_EVALUATION_BATCH = 1024


def train(
    strategy: Strategy,
    model: Model,
    batches: Iterable[Batch],
    lr_scales: Iterable[float] = repeat(1.0),
    goes_on: bool = False,
) -> None:
    """One step for each batch, with a schedule's factor on the learning rate for each.

    If the training `goes_on`, the last push brings the dense weights back, as all others do.
    """
    meter, scales = strategy.meter, iter(lr_scales)
    opening = ((batch, model.pull(strategy, batch)) for batch in batches)
    step = _whole_step(strategy, model)
    with model.attached(strategy):
        meter.enter("pull")
        for batch, pull in held_back(opening, strategy):
            with step:
                params = pull.wait()
                meter.enter("compute")
                _, grads = model.gradients(params, batch)
                meter.enter("push")
                strategy.push(grads, pull, samples=len(batch))
                model.end_step(strategy, next(scales))
                pull.close()
            meter.enter("pull")
    if goes_on:
        fetch_dense(strategy)
    strategy.flush()
    strategy.backend.synchronize()
    meter.enter(None)


def fetch_dense(strategy: Strategy) -> None:
    with closing(strategy.pull_dense(train=False)) as pull:
        pull.wait()


def _whole_step(strategy: Strategy, model: Model) -> AbstractContextManager[None]:
    """One graph, if the classes of both promise it. Their heirs and wrappers may do anything."""
    promised = all(vars(type(part)).get("only_launches") for part in (strategy, model))
    return strategy.backend.graph() if promised else nullcontext()


def held_back(opening: Iterable[Step], strategy: Strategy) -> Iterator[Step]:
    """Steps that each open a pull, so late that the strategy has as many open as it wants."""
    opened: deque[Step] = deque()
    for step in opening:
        opened.append(step)
        if len(opened) == strategy.lookahead:
            yield opened.popleft()
    yield from opened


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


def in_batches(rows: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(rows), size):
        yield rows.slice(start, min(start + size, len(rows)))


def predict(strategy: Strategy, model: Model, rows: Batch, batch_size: int) -> Array:
    """Collective. The logits of this worker's rows, on the host. It changes no table."""
    parts = []
    with model.attached(strategy):
        for on_host in in_batches(rows, batch_size):
            batch = on_host.on(strategy.backend)
            with closing(strategy.pull(model.keys(batch), train=False)) as pull:
                logits = model.logits(pull.wait(), batch)
                parts.append(strategy.backend.to_host(logits).astype(np.float32))
    strategy.flush()
    return np.concatenate(parts or [np.empty(0, np.float32)])


def gathered_logits(strategy: Strategy, model: Model, rows: Batch) -> Array:
    """The workers share the rows; the first gets all logits, and the others none.

    Batches start at the same rows for any number of workers, so that all score alike.
    """
    parts = []
    if len(rows):
        workers = strategy.workers
        share = -(-len(rows) // (_EVALUATION_BATCH * workers.size)) * _EVALUATION_BATCH
        own = rows.slice(*(min(end * share, len(rows)) for end in (workers.rank, workers.rank + 1)))
        logits = predict(strategy, model, own, _EVALUATION_BATCH)
        parts = [part for part in strategy.workers.gather(logits) if len(part)]
    return np.concatenate(parts) if parts else np.empty(0)
