"""What some records say of a job: its tables, its settings, and how long its model takes."""

import math
from collections.abc import Sequence
from statistics import NormalDist, median
from typing import Any, NamedTuple

from psbench.cluster.cards import CARDS, card_named
from psbench.cluster.hardware import Hardware, hardware_of
from psbench.config import flag, value_of
from psbench.errors import InputError
from psbench.predict.keys import distinct_keys
from psbench.predict.learning import is_of_learning
from psbench.record import Record, Result, TableFacts, Work
from psbench.runtime.settings import GPU_FACTOR, Settings
from psbench.strategies import FLAGS, STRATEGIES

_OF_THE_JOB = ("model", "width", "optimizer", "sparse_optimizer", "table", "skew")
_OF_THE_STRATEGIES = (*FLAGS, "strategy_options", "ranks_per_trainer")
_MOST_SPREAD = 0.15


class Step(NamedTuple):
    """The model's part of one worker's step."""

    samples: int
    seconds: float
    source: str  # cpu or gpu, if it was measured on that; other-gpu; or data-sheet


class Calibration:
    def __init__(self, records: Sequence[Record], rows: float | None = None) -> None:
        """With `rows`, the sparse tables together have so many in the end."""
        for other in records:
            _require_same_job(records[0], other)
        self.records = records
        self._timed = [record for record in records if not is_of_learning(record)]
        if not self._timed:
            raise InputError(
                "a record of learn has no speeds. Add one of a run: psbench --out FILE"
            )
        for record in self._timed:
            _require_finished(record)
        self.record = max(self._timed, key=lambda record: record.data.train_rows)
        self.tables = [t for t in self.record.tables if not t.sparse or t.keys_per_sample]
        self.work = self.record.work or Work.of(self.tables)
        self.rows = _rows(self.record, self.tables, rows)
        self.table_bytes = sum(self.rows.get(t.name, 1) * t.held_row_bytes for t in self.tables)
        self.own_model = ":" in str(self.record.config.get("model"))

    def names(self) -> list[str]:
        """The records' entries that can cross nodes. No module is imported because one names it."""
        names = {result.strategy for record in self._timed for result in record.results}
        return [
            name
            for name in sorted(names)
            if (kind := STRATEGIES.get(name.partition("+")[0])) and kind.crosses_nodes
        ]

    def settings(self, compress: str | None = None, **changes: Any) -> Settings:
        """Those of the records that a strategy or a table heeds."""
        declared, stored = Settings.declared(), self.record.config
        values = {
            name: value_of(declared[name].kind, str(value), f"the record's {name} is {value!r}")
            for name in (*_OF_THE_STRATEGIES, "optimizer", "sparse_optimizer")
            if (value := stored.get(name)) is not None
        }
        return Settings.of(**values | changes, compress=compress)

    def compression(self, name: str) -> str | None:
        """Of an entry such as sharded+topk, as its record spells it."""
        entries = (own for own in self._timed if any(r.strategy == name for r in own.results))
        method = name.partition("+")[2] or None
        return method and str(next((own.config.get("compress") for own in entries), method))

    def step(self, hardware: Hardware, samples: int | None = None) -> Step:
        """On a worker of this hardware. By default its batch is what a run there would take."""
        if not hardware.gpus_per_node:
            if not (runs := self._runs("cpu")):
                raise InputError(
                    "no record shows the model's time on CPUs. Add one, of --device cpu."
                )
            samples = samples or _batch(*runs[0])
            return Step(samples, samples * self._sample_s(runs) / hardware.speed, "cpu")
        card, runs = CARDS[hardware.gpu], self._runs("cuda")
        named = [(card_named(run[0].cluster.gpu or ""), run) for run in runs]
        if same := [run for name, run in named if name == hardware.gpu]:
            samples = samples or _batch(*same[0])
            return Step(samples, samples * self._sample_s(same), "gpu")
        if other := next(((name, run) for name, run in named if name), None):
            name, run = other
            samples = samples or _batch(*run)
            slower = card.step_s(self.work, samples) / CARDS[name].step_s(self.work, samples)
            return Step(samples, samples * self._sample_s([run]) * slower, "other-gpu")
        on_cpus = self.record.cluster.device == "cpu"
        samples = samples or _batch(self.record) * (GPU_FACTOR if on_cpus else 1)
        return Step(samples, card.step_s(self.work, samples), "data-sheet")

    def spread(self) -> float:
        """The deviation of a step's time, as a share of it: from the waits for the slowest."""
        shares = [
            result.straggling_s
            / result.phases_s["compute"]
            / NormalDist().inv_cdf((result.workers - 0.375) / (result.workers + 0.25))
            for record, result in self._runs("cpu")
            if result.straggling_s and result.phases_s and result.workers > 1
            if not (record.cluster.oversubscribed or record.config.get("straggler"))
        ]
        return min(median(shares or [0]), _MOST_SPREAD)

    def _runs(self, device: str) -> list[tuple[Record, Result]]:
        runs = [
            (record, result)
            for record in self._timed
            for result in record.results
            if (result.device or record.cluster.device) == device and result.workers
            if result.samples and (result.phases_s or {}).get("compute") and not result.diverged
        ]
        # Threads spin, which looks like compute.
        return [run for run in runs if (run[1].threads or 1) == 1 or device != "cpu"] or runs

    @staticmethod
    def _sample_s(runs: list[tuple[Record, Result]]) -> float:
        def of(record: Record, result: Result) -> float:
            phases = result.phases_s if record.cluster.gpus else result.phases_cpu_s
            speed = (hardware_of(record.config.get("simulate")) or Hardware()).speed
            return (phases or {}).get("compute", 0) * speed * result.workers / (result.samples or 1)

        return median(of(*run) for run in runs)


def _batch(record: Record, result: Result | None = None) -> int:
    """Of one worker."""
    if given := record.config.get("batch_size"):
        return int(given)
    workers = max(own.workers for own in ([result] if result else record.results))
    return math.ceil((record.config.get("global_batch") or 1) / max(workers, 1))


def _rows(record: Record, tables: list[TableFacts], total: float | None) -> dict[str, float]:
    """Those of one epoch, unless a table's size is fixed or the user said otherwise."""
    rows = {t.name: t.rows or distinct_keys(t, record.data.train_rows) for t in tables if t.sparse}
    if total and not rows:
        raise InputError(
            "--rows sizes the sparse tables, and this run had none: its weights all travelled "
            "whole, as small embeddings do. Drop --rows, or run again with sparse=True."
        )
    return {name: own * (total / sum(rows.values()) if total else 1) for name, own in rows.items()}


def _require_same_job(first: Record, other: Record) -> None:
    ours, theirs = (
        {"data": record.data.name, "metric": record.metric.name}
        | {flag(name): record.config.get(name) for name in _OF_THE_JOB}
        for record in (first, other)
    )
    for name in ours:
        if ours[name] != theirs[name]:
            raise InputError(
                f"the records differ in {name}: {ours[name]} and {theirs[name]}. Give those of one "
                "job."
            )


def _require_finished(record: Record) -> None:
    if not record.tables:
        cause = "was made by an earlier psbench" if record.complete else "is of an unfinished run"
        raise InputError(f"the record has no table sizes or key overlap: it {cause}. Run again.")
    if not all(t.row_bytes and (t.samples or not t.keys_per_sample) for t in record.tables):
        raise InputError("the record is damaged: a table has no size. Run again.")
