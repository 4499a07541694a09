"""What is trained, whatever the strategy: the data, the model, and settings that fit them."""

import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self

from psbench.cluster.devices import Devices
from psbench.cluster.simulated.gpus import devices_for
from psbench.cluster.topology import Cluster
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset
from psbench.data.encoding import Encoding
from psbench.data.generated import WORKLOADS, generate
from psbench.data.objectives import BINARY, Objective
from psbench.data.source import Bar, DataOptions, Progress, quiet
from psbench.errors import InputError
from psbench.metric import GROUP_AUC, Metric
from psbench.models import BuiltIn
from psbench.models.base import Design, Model
from psbench.models.task import DataShape, OwnRows, Task, load_task, scores
from psbench.runtime.placement import Placement, place
from psbench.runtime.settings import (
    AnySettings,
    Settings,
    generated_rows,
    learning_rates,
)
from psbench.strategies.base import Job, Strategy
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.optimizers import Optimizer
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Plan(Generic[AnySettings]):
    cluster: Cluster
    settings: AnySettings  # resolved
    dataset: Dataset
    backend: Backend  # this rank's GPU, if it has one
    devices: Devices = field(default_factory=Devices)
    copies_batches: bool = False  # whether the training rows do not fit on some rank's GPU
    task: Task = field(default_factory=BuiltIn)
    checking: bool = False

    def place(self, name: str, kind: type[Strategy]) -> Placement:
        return place(self.cluster, self.settings, name, kind, self.devices, self.backend)

    def but(self, **changes: Any) -> Self:
        """With other values of these settings."""
        return replace(self, settings=replace(self.settings, **changes))

    def model(self, backend: Backend | None = None, dtype: str = "float32") -> Model:
        settings, dataset = self.settings, self.dataset
        backend = backend or self.backend
        if backend.is_gpu and backend.on_host:  # simulated: the model's time is counted as a whole
            backend = cpu_backend()
        design = Design(
            example=dataset.train,
            backend=backend,
            dtype=dtype,
            width=settings.width,
            ctr=settings.ctr_rule(),
            objective=self.objective,
            name=settings.model or "",
            vocabulary=dataset.vocabulary,
            checking=self.checking,
        )
        return self.task._model(design)

    @property
    def objective(self) -> Objective:
        return self.task._predicting(self.dataset.objective)

    @property
    def metric(self) -> Metric:
        grouped = self.dataset.train.groups is not None and not self.task.metric
        return GROUP_AUC if grouped else self.task._metric(self.objective)

    def scores(self, rows: Batch, outputs: Array) -> tuple[float | None, float | None]:
        """The metric and the loss, or None where they are undefined."""
        return scores(self.task, self.objective, rows, outputs)

    def job(self, placement: Placement, model: Model, seed: int, **more: Any) -> Job:
        """A fresh training of `model`."""
        settings, placement = self.settings, replace(placement, seed=seed)
        own_lr, asked = self.task._lr, settings.lr
        more |= model.arrange(placement, asked / own_lr if own_lr and asked is not None else 1.0)
        lr, sparse_lr = learning_rates(settings, placement.update_batch)
        dense = Optimizer(name=settings.optimizer, lr=lr, l1=settings.l1, l2=settings.l2)
        sparse = replace(dense, name=settings.sparse_optimizer or dense.name, lr=sparse_lr)
        ctr = settings.ctr_rule(sparse_lr)
        tables = [
            table
            if table.optimizer.lr_place is not None or table.mean
            else replace(table, optimizer=sparse if table.sparse else dense, ctr=table.ctr and ctr)
            for table in model.tables
        ]
        initial = model.initial_weights(seed) if placement.is_first_worker else {}
        return placement.job(tables, initial, **more)


def make_plan(
    cluster: Cluster, settings: AnySettings, dataset: Dataset | None = None
) -> Plan[AnySettings]:
    """Collective. `settings` must have known names."""
    devices = devices_for(cluster, settings)
    task: Task = BuiltIn()
    if settings.model and ":" in settings.model:
        devices, dataset, task = _own_model_where_it_runs(cluster, settings, devices, dataset)
        cluster.everyone.separate_generators()
        task._agree(cluster.everyone)
        if cluster.simulated:
            _require_apart(cluster, task, settings.model)
        if (note := cluster.everyone.together(lambda: task._note)) and note not in dataset.notes:
            dataset = replace(dataset, notes=[*dataset.notes, note])
    devices.announce(cluster)
    settings = _on(devices, settings)
    dataset, backend = dataset or load_dataset(cluster, settings), devices.backend(cluster.rank)
    settings = settings.resolved(dataset, task, devices, cluster.size)
    if dataset.train.size_bytes <= devices.room_for_data_bytes(cluster.rank):
        dataset = replace(dataset, resident=dataset.train.on(backend))
    copies_batches = cluster.rank in devices.gpu_of and dataset.resident is None
    plan = Plan(
        cluster=cluster,
        settings=settings,
        dataset=dataset,
        backend=backend,
        devices=devices,
        copies_batches=any(cluster.everyone.allgather(copies_batches)),
        task=task,
    )
    cluster.everyone.together(plan.model)
    return plan


def _on(devices: Devices, settings: AnySettings) -> AnySettings:
    return replace(settings, device="cuda" if devices.gpu_of else "cpu")


def _own_model_where_it_runs(
    cluster: Cluster, settings: Settings, devices: Devices, given: Dataset | None
) -> tuple[Devices, Dataset, Task]:
    """Only the task shows which framework it needs, and so whether it can use the GPUs."""
    if settings.table == "ctr":
        raise InputError(f"{settings.model} has plain tables: drop --table.")
    dataset, task = _own_model(cluster, _on(devices, settings), devices.real_number, given)
    obstacle = cluster.everyone.first_true(task._use(devices.real_number))
    devices.enter()  # the user's code may have turned to another GPU
    if not obstacle:
        return devices, dataset, task
    if settings.needs_gpus:
        raise InputError(f"{settings.model} cannot use the GPU: {obstacle}, or use --device cpu.")
    return _own_model_where_it_runs(cluster, settings, Devices(unused_because=obstacle), given)


def _own_model(
    cluster: Cluster, settings: Settings, gpu: int | None, given: Dataset | None
) -> tuple[Dataset, Task]:
    reference = settings.model or ""
    if settings.data or settings.workload:
        dataset = given or load_dataset(cluster, settings)
        vocabulary = dataset.vocabulary or dataset.new_vocabulary()
        shape, objective = DataShape._of(dataset, vocabulary, gpu), dataset.objective
        task = cluster.everyone.together(lambda: load_task(reference, objective, gpu, shape))
        return replace(dataset, vocabulary=vocabulary), task
    task = cluster.everyone.together(lambda: load_task(reference, BINARY, gpu))
    if given:
        return given, task
    rows = cluster.everyone.together(lambda: OwnRows.of(task.train or (), "train"))
    test = cluster.everyone.together(lambda: OwnRows.of(task.test or (), "test"))
    sums = [zlib.crc32(part.tobytes()) for part in (rows.labels, test.labels)]
    if any(theirs != sums for theirs in cluster.everyone.allgather(sums)):
        raise InputError(f"{reference} gives each rank other batches. Seed it, or do not shuffle.")
    cut = len(rows) - settings.rows_to_set_aside(len(rows), cluster.size)
    if cut < 1:
        raise InputError(f"--validation-rows leaves none of the {len(rows)} rows to train on.")
    test = test.slice(0, min(settings.eval_rows or len(test), len(test)))
    return Dataset(train=rows.slice(0, cut), validation=rows.slice(cut, len(rows)), test=test), task


def _require_apart(cluster: Cluster, task: Task, reference: str | None) -> None:
    """Simulated ranks share a process, and with it the globals of the user's file."""
    owners = [own for own in cluster.everyone.allgather(task._state_id) if own]
    if len(set(owners)) < len(owners):
        raise InputError(
            f"{reference} returns the same module at every call, which simulated ranks cannot "
            "share. Build the model inside the function."
        )


def load_dataset(cluster: Cluster, settings: Settings, trained: Encoding | None = None) -> Dataset:
    """Collective. One rank of each machine prepares the data, and all of them map it."""
    if settings.generated:
        return share_dataset(
            cluster, settings.workload, lambda _: _generated(settings, cluster.size)
        )
    dataset = share_dataset(
        cluster, settings.data or settings.workload, partial(_prepared, settings, trained)
    )
    rows = len(dataset.train)
    set_aside = settings.rows_to_set_aside(rows, cluster.size)
    if set_aside >= rows:
        raise InputError(
            f"--validation-rows {set_aside} leaves none of {rows} training rows. Lower it."
        )
    if settings.model == "fm" and dataset.encoding and dataset.encoding.format == "libsvm":
        note = "LIBSVM rows are one slot, so fm has no pairs of slots and learns what logistic does"
        dataset = replace(dataset, notes=[*dataset.notes, note])
    return dataset.setting_aside(set_aside)


def share_dataset(
    cluster: Cluster, source: object, provide: Callable[[Progress], AbstractContextManager[Path]]
) -> Dataset:
    """Collective. `provide` gives the folder of the data set that comes from `source`."""
    everyone, rank = cluster.everyone, cluster.rank
    node = next(node for node in cluster.nodes + cluster.spare_nodes if rank in node)
    with ExitStack() as cleanup:

        def provided(leader: int) -> list[str] | None:
            if rank != leader:
                return None
            return _identity(cleanup.enter_context(provide(quiet if rank else Bar())))

        # Containers on one machine may not see each other's files. Whoever cannot see the folder
        # of the machine's first rank tries that of its node's first, and then makes its own.
        folder = None
        for peers in (cluster.host, node, [rank]):
            lacking = everyone.allgather(folder is None)
            if not any(lacking):
                break
            leader = next((peer for peer in peers if lacking[peer]), -1)
            offered = everyone.allgather(everyone.together(partial(provided, leader)))[leader]
            if folder is None and (rank == leader or _identity(Path(offered[0])) == offered):
                folder = Path(offered[0])
        assert folder is not None
        dataset = Dataset.open(folder)
        # This also keeps the folder until all have mapped it.
        facts = everyone.allgather(
            [len(dataset.train), len(dataset.train.keys), len(dataset.test), dataset.crc32]
        )
    if any(theirs != facts[0] for theirs in facts):
        raise InputError(f"{source} differs between machines. Give each the same file.")
    return dataset


def _identity(folder: Path) -> list[str]:
    """Equal for two processes only if they see the same files at this path."""
    try:
        facts = (folder / "facts.json").stat()
    except OSError:
        return []
    return [str(folder), str(facts.st_ino), str(facts.st_mtime_ns)]


def _prepared(
    settings: DataOptions, trained: Encoding | None, progress: Progress
) -> AbstractContextManager[Path]:
    # Only this rank pays for importing the readers.
    from psbench.data.prepare import prepared
    from psbench.data.purchases import prepared_purchases

    if settings.workload:
        return prepared_purchases(settings, progress)
    return prepared(settings, progress, trained)


@contextmanager
def _generated(settings: Settings, ranks: int) -> Iterator[Path]:
    assert settings.workload is not None
    workload, rows = WORKLOADS[settings.workload], generated_rows(settings, ranks)
    if settings.skew is not None:
        workload = replace(workload, skew=settings.skew)
    if settings.eval_rows:
        workload = replace(workload, test_rows=min(workload.test_rows, settings.eval_rows))
    with ExitStack() as cleanup:
        try:
            folder = Path(
                cleanup.enter_context(tempfile.TemporaryDirectory(prefix="psbench-data-"))
            )
            generate(folder, workload, rows, settings.rows_to_set_aside(rows, ranks), settings.seed)
        except OSError as error:
            raise InputError(
                f"cannot prepare the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "local folder with room for it."
            ) from error
        yield folder
