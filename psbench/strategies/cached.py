"""As downpour, but each worker keeps copies of hot rows, and sums their gradients.

A cached row is fetched, and its sum pushed, at least once in every `cache_steps` steps. The
servers know nothing of the cache. A flush pushes all sums and empties it.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from psbench.config import Option
from psbench.ps import Flag
from psbench.strategies.base import Interval, Job, Pull, Strategy, Turn
from psbench.strategies.downpour import Downpour
from psbench.tables.cache import Lookup, RowCache
from psbench.tables.spec import NO_PULL, Params, Push
from psbench_kernels import Array


class Cached(Downpour):
    runs_on_gpus = False  # the cache has no kernels of its own
    defaults: ClassVar = {
        "cache_steps": Interval(help="ps-cached: the most steps that a row is kept.", usual=128),
        "cache_mb": Option(64, "ps-cached: the memory of a worker's cache.", least=1, most=65_536),
    }
    amounts = staticmethod(Strategy.amounts)  # predict has no model of a cache

    @classmethod
    def row_bound(cls, options: Mapping[str, Any]) -> int | None:
        return options["cache_steps"]

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # A CTR table counts and decays at each push, so its pushes cannot be summed.
        tables = [t for t in job.tables if t.sparse and not t.ctr and t.name in self._pushed]
        size_bytes = self.options["cache_mb"] * 10**6 // max(len(tables), 1)
        bound = self.options["cache_steps"]
        self._caches = {t.name: RowCache(t, job.backend, size_bytes, bound) for t in tables}
        # By table, the last pull that went through its cache, and what that pull fetched.
        self._lookups: dict[str, tuple[Pull, Lookup]] = {}
        self._fetched: dict[str, Params] = {}
        self._last_step = Push({}, samples=0, lr_scale=1.0)  # that was not skipped

    def next_turn(self) -> Turn:
        if self._turn is None and self.open_pulls:  # the turn comes with a pull's reply
            self.open_pulls[-1].wait()
        return super().next_turn()

    def start_pull(self, pull: Pull) -> None:
        if not pull.train:  # otherwise the steps before its wait still change the cache
            super().start_pull(pull)

    def keys_to_fetch(self, pull: Pull) -> Mapping[str, Array]:
        keys = dict(pull.keys)
        for name in self._caches.keys() & keys.keys() if pull.train else ():
            if not self._in_use(name):
                self._lookups[name] = pull, self._caches[name].look_up(keys[name])
                keys[name] = self._lookups[name][1].wanted
        return keys

    def finish_pull(self, pull: Pull) -> Params:
        fetched = super().finish_pull(pull)
        self.meter.switch("pull")
        rows, keys = dict(fetched.rows), dict(fetched.keys)
        for name, (user, lookup) in self._lookups.items():
            if user is pull:
                rows[name], keys[name] = self._caches[name].rows(lookup, rows[name]), lookup.keys
                self._fetched[name] = fetched
        return Params(fetched.dense, rows, keys)

    def commit(self, push: Push) -> None:
        self.send_unsent()  # it may hold the caches' last gradients
        grads = dict(push.grads)
        for name in filter(self._in_use, push.grads):
            (user, lookup), fetched = self._lookups[name], self._fetched[name]
            if user.id != push.pulls.get(name, 0):
                continue
            if math.isnan(push.lr_scale):  # the servers will skip this step
                del grads[name]
            else:
                rows, keys = fetched.rows[name], fetched.keys[name]
                grads[name] = self._caches[name].commit(lookup, rows, keys, grads[name])
        if not math.isnan(push.lr_scale) and push.samples:
            self._last_step = push._replace(grads={}, steps=0)
        super().commit(push._replace(grads=grads))

    def finish(self, flags: Flag) -> None:
        drained = {name: cache.drain() for name, cache in self._caches.items()}
        if keys := {name: own for name, (own, _) in drained.items() if len(own)}:
            reply = self.client.request(Flag.TRAIN, self.unsent, NO_PULL, keys)
            rows = self.client.wait(reply).params.rows
            sums = {name: self._caches[name].merged(drained[name][1], rows[name]) for name in keys}
            self.unsent = self._last_step._replace(grads=sums, pulls=dict.fromkeys(sums, NO_PULL))
        super().finish(flags)

    def _in_use(self, name: str) -> bool:
        """A cache serves one pull at a time. Another that overlaps it fetches all its rows."""
        return name in self._lookups and self._lookups[name][0].open
