"""As downpour, but each worker keeps copies of hot rows, and sums their gradients.

A cached row is fetched, and its sum pushed, at least once in every `cache_steps` steps. The
sums travel with their keys, so the servers know nothing of the cache. A flush pushes all sums and
empties it. This follows HET (Miao et al., VLDB 2022).
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from psbench.config import Option
from psbench.ps import Kind
from psbench.strategies.base import Interval, Job, Pull
from psbench.strategies.downpour import Downpour
from psbench.tables.bounds import Bounds
from psbench.tables.cache import Lookup, RowCache
from psbench.tables.spec import NO_PULL, Params, Push
from psbench_kernels import Array


class Cached(Downpour):
    defaults: ClassVar = {
        "cache_steps": Interval(help="ps-cached: the most steps that a row is kept.", usual=128),
        "cache_mb": Option(80, "ps-cached: the memory of a worker's cache.", least=1, most=65_536),
    }

    @classmethod
    def row_bound(cls, options: Mapping[str, Any]) -> int | None:
        return options["cache_steps"]

    @classmethod
    def obstacle_to(cls, bounds: Bounds) -> str | None:
        return "its caches hide from the servers how often a key occurs"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # A CTR table counts and decays at each push, so its pushes cannot be summed.
        tables = [t for t in job.tables if t.sparse and not t.ctr and t.name in self._pushed]
        size_bytes = self.options["cache_mb"] * 10**6 // max(len(tables), 1)
        bound = self.options["cache_steps"]
        self._caches = {t.name: RowCache(t, job.backend, size_bytes, bound) for t in tables}
        self._lookups: dict[tuple[str, int], Lookup] = {}  # by table and pull id
        self._last_step = Push({}, samples=0, lr_scale=1.0)  # that was not skipped

    def route(self, pull: Pull) -> None:
        self.meter.switch("pull")
        keys, ahead = dict(pull.keys), len(self._unused(pull))
        for name in self._cached(pull):
            lookup = self._caches[name].look_up(keys[name], pull.id, ahead)
            self._lookups[name, pull.id], keys[name] = lookup, lookup.missed_keys
        pull.state = self.client.route(pull.id, keys)

    def finish_pull(self, pull: Pull) -> Params:
        params = super().finish_pull(pull)
        self.meter.switch("pull")
        rows, keys = dict(params.rows), dict(params.keys)
        for name in self._cached(pull):
            lookup = self._lookups[name, pull.id]
            self._caches[name].fill(lookup, rows[name])
            rows[name], keys[name] = lookup.rows, lookup.keys
        return Params(params.dense, rows, keys)

    def commit(self, push: Push) -> None:
        self.send_unsent()  # it may hold the caches' last gradients
        if not push.samples:
            rest = {name: grad for name, grad in push.grads.items() if name not in self._caches}
            super().commit(push._replace(grads=rest))
            return
        self._last_step = push._replace(grads={}, steps=0)
        leaving = {
            name: cache.commit(
                self._lookups.get((name, push.pulls.get(name, 0))), push.grads.get(name)
            )
            for name, cache in self._caches.items()
        }
        super().commit(self._with(push, leaving))

    def finish(self, kind: Kind) -> None:
        drained = {name: cache.drain() for name, cache in self._caches.items()}
        if any(len(keys) for keys, _ in drained.values()):
            self.send_unsent()
            self.unsent = self._with(self._last_step, drained)
        super().finish(kind)

    def _cached(self, pull: Pull) -> Iterable[str]:
        return self._caches.keys() & pull.keys.keys() if pull.train else ()

    def _with(self, push: Push, leaving: Mapping[str, tuple[Array, Array]]) -> Push:
        """With these keys' gradients in place of the cached tables'."""
        grads = {name: grad for name, grad in push.grads.items() if name not in leaving}
        for name, (keys, sums) in leaving.items():
            if len(keys):
                values, inverse = self.client.deal(name, keys).rows
                # A new array, since the last may be in flight.
                grads[name] = total = self.backend.xp.zeros(values.shape, values.dtype)
                self.backend.kernels.merge(sums[:, None], inverse, None, None, 1.0, total)
        return push._replace(grads=grads, pulls={**push.pulls, **dict.fromkeys(leaving, NO_PULL)})
