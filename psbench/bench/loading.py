"""One rank of each machine prepares the data, and all of them map it."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from psbench.bench import defaults
from psbench.cluster.topology import Cluster
from psbench.config import Settings
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, generate
from psbench.errors import InputError


def load_dataset(cluster: Cluster, settings: Settings) -> Dataset:
    return share_dataset(cluster, settings.data, lambda to: _write(to, settings, cluster.size))


def share_dataset(cluster: Cluster, source: object, write: Callable[[Path], None]) -> Dataset:
    """Collective. `write` fills a folder with the data set that comes from `source`."""
    everyone, leader = cluster.everyone, cluster.host[0]
    with ExitStack() as cleanup:

        def prepared() -> str | None:
            if cluster.rank != leader:
                return None
            try:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="psbench-data-"))
                write(Path(folder))
            except OSError as error:
                raise InputError(
                    f"cannot prepare the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                    "local folder with room for it."
                ) from error
            return folder

        dataset = Dataset.open(Path(everyone.allgather(everyone.together(prepared))[leader]))
        # This also keeps the folder until all have mapped it.
        sizes = everyone.allgather([len(dataset.train), len(dataset.train.keys), len(dataset.test)])
    if any(size != sizes[0] for size in sizes):
        raise InputError(f"{source} differs between machines. Give each the same file.")
    return dataset


def _write(folder: Path, settings: Settings, ranks: int) -> None:
    if settings.workload:
        rows = defaults.generated_rows(settings, ranks)
        workload = WORKLOADS[settings.workload]
        generate(folder, workload, rows, settings.validation_rows or 0, settings.seed)
    else:
        from psbench.data.prepare import prepare  # only this rank pays for importing DuckDB

        prepare(folder, settings, lambda rows: defaults.validation_rows(settings, rows, ranks))
