"""A few steps of a strategy's real code on a simulated cluster, with a stand-in for the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from psbench.cluster.clock import clock
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import network_busy_s, simulate
from psbench.cluster.simulated.counting import CountingBackend, key_s
from psbench.cluster.simulated.gpus import SimulatedDevices
from psbench.cluster.simulated.scheduler import local
from psbench.cluster.topology import Cluster
from psbench.errors import CannotRunError
from psbench.models.base import Model
from psbench.predict.calibration import Calibration, Step
from psbench.predict.keys import Keys, distinct_keys
from psbench.predict.memory import Memory, memory_of
from psbench.runtime.footprint import held_in
from psbench.runtime.loop import train, turns
from psbench.runtime.placement import Placement, Session, place
from psbench.runtime.settings import Settings
from psbench.strategies import declared
from psbench.strategies.base import Interval, Strategy
from psbench.tables.backend import Buffer
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array

_DISTINCT_ROUNDS, _LEAST_TIMED_ROUNDS, _MOST_TIMED_ROUNDS, _TIMED_STEPS = 2, 4, 12, 96
# Up to the first, kernels are timed at full size. Otherwise they are counted, in a miniature.
_FULL_BYTES, _MINIATURE_BYTES = 2e9, 3e7
_BUFFERS = 6  # copies of what a worker pulls, on it and on the owners
_BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Entry:
    """A strategy with its settings."""

    name: str
    kind: type[Strategy]
    settings: Settings

    @property
    def period(self) -> int:
        """After how many steps its work repeats."""
        options, kinds = self.settings.options_of(self.kind), declared(self.kind).items()
        return max([1, *(options[name] for name, own in kinds if isinstance(own, Interval))])


class Rehearsed(NamedTuple):
    workers: float
    servers: float
    update_samples: float
    round_s: float  # in which each worker makes one step
    network_share: float  # of that, for which the busiest link or a collective is at work
    algorithm_share: float  # likewise, for collectives that depend on an MPI's algorithm
    staleness: float
    table_copies: float  # over all ranks
    memory: Memory


class _Outcome(NamedTuple):
    """Of one rank."""

    marks: list[tuple[float, ...]]  # for each step: the time, and `network_busy_s`
    staleness_sum: int
    pushes: int
    copies: float
    memory: Memory


class Rehearser:
    def __init__(self, job: Calibration) -> None:
        self.job, self._spread = job, job.spread()
        self._keys = {table.name: Keys(table) for table in job.tables if table.sparse}

    def rehearse(
        self, entry: Entry, hardware: Hardware, step: Step, copies: float | None
    ) -> Rehearsed | None:
        """None if it cannot run there. Unless it is known how many `copies` of the tables all ranks
        will hold, it takes a miniature."""
        workers = hardware.nodes * (hardware.gpus_per_node or hardware.ranks_per_node)
        if not (hardware.gpus_per_node or hardware.spare_nodes):
            workers = max(workers - (entry.settings.servers or 0), 1)
        timed = min(max(_TIMED_STEPS // workers, _LEAST_TIMED_ROUNDS), _MOST_TIMED_ROUNDS)
        # Batches come round again, so that their rows exist, but too late for any cache of rows.
        distinct = max(_DISTINCT_ROUNDS, entry.period + 1)
        timed = math.ceil(timed / entry.period) * entry.period
        samples = distinct * workers * step.samples
        hardware = replace(hardware, scale=self._scale(hardware, step, workers, samples, copies))
        keys = {name: own.of(samples, hardware.scale) for name, own in self._keys.items()}
        # Rows are first made in another order, since in a real table a batch's lie far apart.
        passes = (
            {name: np.random.default_rng(0).permutation(own) for name, own in keys.items()},
            keys,
        )
        placements: list[Placement] = []

        def work(cluster: Cluster) -> _Outcome | None:
            settings = replace(entry.settings, batch_size=step.samples)
            devices = SimulatedDevices.of(hardware, settings)
            backend = devices.backend(cluster.rank)
            try:
                placement = place(cluster, settings, entry.name, entry.kind, devices, backend)
            except CannotRunError:
                return None
            placement = replace(placement, options=_shrunk(placement.options, hardware.scale))
            placements.append(placement)
            model = _StandIn(self.job, placement, settings, step, self._spread, passes, samples)
            return self._trained(
                placement, model, distinct + timed + 1 + (not entry.kind.synchronous), samples
            )

        outcomes = list(filter(None, simulate(hardware, work)))
        if not outcomes:
            return None
        roles = placements[0].team.roles
        marks = np.array(sorted(mark for own in outcomes for mark in own.marks))
        rounds = marks[len(roles.workers) - 1 :: len(roles.workers)][distinct:][: timed + 1]
        # The median leaves out rare mishaps, such as a buffer that grows. But asynchronous steps
        # come in bursts.
        middle: Any = np.median if entry.kind.synchronous else np.mean
        round_s, *busy_s = middle(np.diff(rounds[:: entry.period], axis=0), 0) / entry.period
        network_share, algorithm_share = np.minimum(busy_s / round_s, 1).tolist()
        memories, per_node = [own.memory for own in outcomes], hardware.ranks_per_node
        return Rehearsed(
            workers=len(roles.workers),
            servers=len(roles.servers),
            update_samples=placements[0].update_batch,
            round_s=float(round_s),
            network_share=network_share,
            algorithm_share=algorithm_share,
            staleness=sum(own.staleness_sum for own in outcomes)
            / max(sum(own.pushes for own in outcomes), 1),
            table_copies=sum(own.copies for own in outcomes),
            memory=Memory.fullest(
                [memories[at : at + per_node] for at in range(0, len(memories), per_node)],
                hardware.nodes,
            ),
        )

    def _scale(
        self, hardware: Hardware, step: Step, workers: int, samples: int, copies: float | None
    ) -> int:
        size_bytes = 0.0
        for table in self.job.tables:
            pulled = distinct_keys(table, step.samples) if table.sparse else 1
            size_bytes += workers * _BUFFERS * pulled * table.row_bytes
            if table.sparse:
                size_bytes += (
                    (copies or workers) * distinct_keys(table, samples) * table.held_row_bytes
                )
                size_bytes += 8 * samples * table.keys_per_sample
        fits = copies and size_bytes <= _FULL_BYTES and not hardware.gpus_per_node
        return 1 if fits else math.ceil(size_bytes / _MINIATURE_BYTES)

    def _trained(
        self, placement: Placement, model: "_StandIn", rounds: int, distinct_samples: int
    ) -> _Outcome:
        job, host = self.job, cast(CountingBackend, placement.devices.host)
        initial = model.initial_weights(0) if placement.is_first_worker else {}
        more = {"uses_blas_threads": False, "overlap": job.work.keeps_dense}
        samples = rounds * len(placement.team.roles.workers) * placement.batch_size

        def work(strategy: Strategy) -> None:
            model.strategy = strategy
            spans = (range(*at) for at in turns(strategy, 0, samples, placement.global_batch))
            train(strategy, model, cast(Any, spans))

        with Session(placement.kind, placement.job(model.tables, initial, **more)) as session:
            held = [own for own in held_in(session) if own.spec.sparse]
            tables = {table.name: table for table in job.tables}
            real_bytes = sum(
                own.share * job.rows[name] * tables[name].held_row_bytes
                for own in held
                if not own.on_gpu and (name := own.spec.name)
            )
            # All simulated ranks share one core's caches.
            at_hand_bytes = sum(
                distinct_keys(table, distinct_samples) * table.held_row_bytes
                for table in job.tables
                if table.sparse and model.scale == 1
            )
            host.further_key_s = max(key_s(real_bytes) - key_s(min(at_hand_bytes, real_bytes)), 0)
            session.run(work)
            tally = session.job.meter.tally
            copies = sum(own.share for own in held) / max(len(job.rows), 1)
            memory = memory_of(job, placement, held, model.scale)
            return _Outcome(model.marks, tally.staleness_sum, tally.pushes_applied, copies, memory)


def _shrunk(options: Mapping[str, Any], scale: int) -> dict[str, Any]:
    """An option in megabytes is as much smaller as the miniature."""
    return {n: math.ceil(own / scale) if n.endswith("_mb") else own for n, own in options.items()}


class _StandIn(Model):
    """It takes the model's time, and returns gradients of the right shapes. A batch is a range."""

    strategy: Strategy

    def __init__(
        self,
        job: Calibration,
        placement: Placement,
        settings: Settings,
        step: Step,
        spread: float,
        passes: Sequence[Mapping[str, Array]],
        samples: int,
    ) -> None:
        """`passes` has the keys of so many `samples`: for the first pass, and for later ones."""
        hardware = placement.cluster.simulated
        assert hardware is not None
        self.scale, self._passes, self._samples = hardware.scale, passes, samples
        self._cluster, self._sample_s = placement.cluster, step.seconds / step.samples
        self._spread = 0 if hardware.gpus_per_node else spread
        self._rng, self._compresses = (
            np.random.default_rng(placement.cluster.rank),
            placement.compress,
        )
        dense = Optimizer(name=settings.optimizer, lr=0.01)
        sparse = replace(dense, name=settings.sparse_optimizer or dense.name)
        summed = job.work.keeps_dense and placement.kind.synchronous
        self.tables = [
            TableSpec(name=t.name, sparse=True, width=math.ceil(t.row_bytes / 4), optimizer=sparse)
            if t.sparse
            else TableSpec(
                name=t.name,
                sparse=False,
                width=math.ceil(t.row_bytes / 4 / self.scale),
                optimizer=TableSpec.optimizer if summed else dense,
                mean=summed,
                scale=self.scale,
            )
            for t in job.tables
        ]
        self._grads = {table.name: Buffer(placement.backend, "float32") for table in self.tables}
        self.marks: list[tuple[float, ...]] = []

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return {t.name: np.zeros(t.width, np.float32) for t in self.tables if not t.sparse}

    def keys(self, batch: Any) -> dict[str, Array]:
        start = batch.start % self._samples
        bounds = start, min(start + len(batch), self._samples)
        return {
            name: keys[slice(*(at * len(keys) // self._samples for at in bounds))]
            for name, keys in self._passes[batch.start >= self._samples].items()
        }

    def logits(self, params: Params, batch: Any) -> Array:
        raise NotImplementedError

    def gradients(self, params: Params, batch: Any) -> tuple[float, dict[str, Array]]:
        actor, grads = local.actor, {}
        now_s = clock.now_s()
        self.marks.append((now_s, *network_busy_s(self._cluster)))
        for table in self.tables:
            shape = params.rows[table.name].values.shape if table.sparse else (table.width,)
            grads[table.name] = own = self._grads[table.name].empty(*shape)
            own.fill(1)
            if self._compresses:  # top-k needs values that differ
                self._rng.random(out=own, dtype=np.float32)
        seconds = len(batch) * self._sample_s * max(self._rng.normal(1, self._spread), 0)
        # As in a framework's backward pass, each dense gradient leaves once it is ready.
        early = [t.name for t in self.tables if not t.sparse and self.strategy.overlap]
        actor.instead(seconds * (1 - _BACKWARD_SHARE * bool(early)))
        for name in early:
            actor.charge(seconds * _BACKWARD_SHARE / len(early))
            self.strategy.push({name: grads.pop(name)}, None, len(batch))
        return 0.0, grads
