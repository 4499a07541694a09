"""The benchmark's readers, for the user's own loop."""

import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from psbench.config import choose
from psbench.data.dataset import Dataset
from psbench.data.source import DataOptions, FileOptions
from psbench.data.unseen import UNLIKE, UNSEEN
from psbench.errors import InputError
from psbench.library import encodings
from psbench.models.task import DataShape, features
from psbench.tables.backend import reference_backend
from psbench_kernels import Array

_NUMBERS = ("max_rows", "eval_rows", "seed", "key_version")


class _Fields(NamedTuple):
    labels: Array  # float32 [rows]
    dense: Array  # float32 [rows, features]
    keys: Array  # int64, any value; row after row, and in each row slot after slot
    offsets: Array | None  # where each bag starts; None if each holds one key
    values: Array | None  # the keys' weights, if the file has any
    ids: Array | None  # once `shape.vocabulary_sizes` has been read


class ArrayBatch(_Fields):
    """One batch, as NumPy arrays that may be read-only."""

    weights: Array | None = None  # of the rows, if they have any


class Data:
    """A file, read and split as `--data` does. Keywords are named as its flags. It needs no MPI.

    `init_from` is a checkpoint, an export or another `Data`. The file is then read by that
    encoding, and no row is held out. New keys get new ids, unless `grow` is false.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        init_from: "str | os.PathLike[str] | Data | None" = None,
        grow: bool = True,
        **options: Any,
    ) -> None:
        from psbench.data.conversion import RESPELLED
        from psbench.data.order import GIVES_AWAY
        from psbench.data.prepare import prepared  # the readers are slow to import

        names = [*FileOptions.declared(), "test_data", "eval_rows", "cache_dir", "seed"]
        options = {
            choose("option", name, names): value if name in _NUMBERS else str(value)
            for name, value in options.items()
            if value is not None
        }
        earlier = None
        if isinstance(init_from, Data):
            earlier = encodings.sources[init_from]
        elif init_from is not None:
            earlier = encodings.stored_at(init_from)
        trained = earlier.encoding if earlier else None
        with prepared(DataOptions(data=os.fspath(path), **options), trained=trained) as folder:
            self._dataset = own = Dataset.open(folder)
        self._vocabulary = encodings.sources[self] = (
            earlier.over(own.train, own.encoding, grow) if earlier else own.new_vocabulary()
        )
        spoiling = UNSEEN, UNLIKE, RESPELLED, GIVES_AWAY
        for note in own.notes + (earlier.notes_on(own.train) if earlier else []):
            if any(words in note for words in spoiling):
                warnings.warn(f"{note}.", stacklevel=2)
        self.shape = DataShape._of(self._dataset, self._vocabulary)

    def batches(
        self, size: int, part: str = "train", index: int = 0, workers: int = 1
    ) -> Iterator[ArrayBatch]:
        """One pass over `"train"` or `"test"`. Worker `index` gets every `workers`-th batch."""
        rows = getattr(self._dataset, choose("part", part, ["train", "test"]))
        if size < 1:
            raise InputError(f"the batch size is {size}, but must be at least 1.")
        encodings.give(self._vocabulary)
        for start in range(index * size, len(rows), workers * size):
            batch = rows.slice(start, min(start + size, len(rows)))
            own = ArrayBatch(batch.labels, *features(batch, self._vocabulary, reference_backend()))
            own.weights = batch.weights
            yield own
