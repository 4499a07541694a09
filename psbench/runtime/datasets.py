"""One rank of each machine prepares the data, and all of them map it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from psbench.cluster.topology import Cluster
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, generate
from psbench.data.options import DataOptions
from psbench.data.progress import Bar
from psbench.data.source import Progress, quiet
from psbench.errors import InputError
from psbench.runtime.settings import Settings, generated_rows, validation_rows


def load_dataset(cluster: Cluster, settings: Settings) -> Dataset:
    """Collective."""
    if settings.workload:
        return share_dataset(
            cluster, settings.workload, lambda _: _generated(settings, cluster.size)
        )
    dataset = share_dataset(cluster, settings.data, partial(_prepared, settings))
    rows = len(dataset.train)
    set_aside = validation_rows(settings, rows, cluster.size)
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
    everyone, leader = cluster.everyone, cluster.host[0]
    with ExitStack() as cleanup:

        def folder() -> str | None:
            if cluster.rank != leader:
                return None
            return str(cleanup.enter_context(provide(Bar() if cluster.rank == 0 else quiet)))

        dataset = Dataset.open(Path(everyone.allgather(everyone.together(folder))[leader]))
        # This also keeps the folder until all have mapped it.
        facts = everyone.allgather(
            [len(dataset.train), len(dataset.train.keys), len(dataset.test), dataset.crc32]
        )
    if any(theirs != facts[0] for theirs in facts):
        raise InputError(f"{source} differs between machines. Give each the same file.")
    return dataset


def _prepared(settings: DataOptions, progress: Progress) -> AbstractContextManager[Path]:
    from psbench.data.prepare import prepared  # only this rank pays for importing the readers

    return prepared(settings, progress)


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
            generate(folder, workload, rows, settings.validation_rows or 0, settings.seed)
        except OSError as error:
            raise InputError(
                f"cannot prepare the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "local folder with room for it."
            ) from error
        yield folder
