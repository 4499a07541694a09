"""The rows of a run, split by purpose.

Rows lie in flat files, which all ranks of a machine map and so hold only once.
"""

import json
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from psbench import machine
from psbench.data.batch import Batch
from psbench.data.encoding import Encoding
from psbench.data.objectives import BINARY, Objective
from psbench.data.vocabulary import Vocabulary
from psbench.files import locked
from psbench.tables.backend import Backend
from psbench_kernels import Array

_OPTIONAL = {"offsets": "i8", "values": "f4", "weights": "f4", "groups": "u8"}
_DTYPES = {"labels": "f4", "dense": "f4", "keys": "u8"} | _OPTIONAL
_CHUNK_BYTES = 8 << 20
_SAMPLE_RUNS = 64
# By device, inode and size, so that the ranks of a simulation map each file once.
_mappings: WeakValueDictionary[tuple[int, int, int], mmap.mmap] = WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class Dataset:
    train: Batch
    validation: Batch
    test: Batch
    notes: list[str] = field(default_factory=list)
    best_auc: float | None = None
    encoding: Encoding | None = None  # of a file
    crc32: int | None = None  # of a file's training rows
    resident: Batch | None = None  # the training rows again, in a GPU's memory
    vocabulary: Vocabulary | None = None  # if a user's model is to read these rows

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """`folder` holds the rows `train` and `test`, and what `describe` wrote."""
        facts = json.loads((folder / "facts.json").read_text())
        facts["encoding"] = Encoding(**facts["encoding"]) if "encoding" in facts else None
        rows = map_rows(folder / "train")
        validation_rows = facts.pop("validation_rows", 0)
        whole = cls(train=rows, validation=rows, test=map_rows(folder / "test"), **facts)
        return whole.setting_aside(validation_rows)

    @property
    def objective(self) -> Objective:
        return self.encoding.objective if self.encoding else BINARY

    def new_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.train, self.encoding)

    def setting_aside(self, rows: int) -> "Dataset":
        """With the last training rows as its validation rows."""
        cut, end = len(self.train) - rows, len(self.train)
        return replace(self, train=self.train.slice(0, cut), validation=self.train.slice(cut, end))

    def samples(self, start: int, stop: int, backend: Backend) -> Batch:
        """Part of the endless stream that goes through the training rows, epoch after epoch."""
        rows = len(self.train)
        first = start % rows
        if first + stop - start > rows:
            return self.train.take(np.arange(start, stop) % rows).on(backend)
        if self.resident is not None and not backend.on_host:
            return self.resident.slice(first, first + stop - start)
        return self.train.slice(first, first + stop - start).on(backend)


def describe(folder: Path, **facts: object) -> None:
    """`facts` are the fields of `Dataset` that hold no rows, and any `validation_rows`."""
    (folder / "facts.json").write_text(json.dumps(facts, default=asdict))


def write_rows(folder: Path, batches: Iterable[Batch], lasting: bool = False) -> None:
    """There must be a batch, though it may be empty. `lasting` rows will be synced later."""
    folder.mkdir()
    occurrences, one_key_a_bag, all_ones = 0, True, True
    flushed = dict.fromkeys(_DTYPES, 0)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        for batch in batches:
            arrays = {name: getattr(batch, name) for name in _DTYPES}
            if batch.offsets is not None:
                one_key_a_bag = one_key_a_bag and bool((np.diff(batch.offsets) == 1).all())
                first = 1 if files["offsets"].tell() else 0
                arrays["offsets"] = (batch.offsets + (occurrences - batch.offsets[0]))[first:]
            all_ones &= batch.values is None or bool((batch.values == 1).all())
            occurrences += len(batch.keys)
            for name, array in arrays.items():
                if array is not None:
                    files[name].write(np.ascontiguousarray(array, _DTYPES[name]).ravel().data)
            for name, file in files.items():
                if lasting and (pending := file.tell() - flushed[name]) >= _CHUNK_BYTES:
                    machine.start_writing(file.fileno(), flushed[name], pending)
                    flushed[name] += pending
    if one_key_a_bag:
        (folder / "offsets").write_bytes(b"")
    if all_ones:
        (folder / "values").write_bytes(b"")
    shape = {"slots": batch.slots, "features": batch.dense.shape[1]}
    (folder / "shape.json").write_text(json.dumps(shape))


class StoredRows:
    """Copies of some rows at a time. A pass over mapped rows would make all of them our memory."""

    def __init__(self, folder: Path) -> None:
        shape = json.loads((folder / "shape.json").read_text())
        self.folder, self._slots, self._features = folder, shape["slots"], shape["features"]
        self._sizes_bytes = {name: (folder / name).stat().st_size for name in _DTYPES}
        self.count = self._sizes_bytes["labels"] // 4
        # Groups only score, so they must not change the order of training.
        size_bytes = sum(self._sizes_bytes.values()) - self._sizes_bytes["groups"]
        self.chunk_rows = max(1, _CHUNK_BYTES * self.count // size_bytes)

    def chunks(self, start: int, stop: int) -> Iterator[Batch]:
        for first in range(start, stop, self.chunk_rows):
            yield self.read([(first, min(first + self.chunk_rows, stop))])

    def read(self, spans: Sequence[tuple[int, int]] | Array) -> Batch:
        """The rows of each (start, stop), one span after another."""
        rows = np.array(spans, np.int64)
        places, offsets = rows * self._slots, None
        if self._sizes_bytes["offsets"]:
            parts = self._parts("offsets", places + np.array([0, 1]))
            places = np.array([(part[0], part[-1]) for part in parts])
            shifts = np.cumsum(np.diff(places)) - places[:, 1]
            moved = [part[1:] + shift for part, shift in zip(parts, shifts, strict=True)]
            offsets = np.concatenate([[0], *moved])
        return Batch(
            labels=self.array("labels", rows),
            dense=self.dense(rows),
            keys=self.array("keys", places),
            slots=self._slots,
            offsets=offsets,
            values=self.array("values", places) if self._sizes_bytes["values"] else None,
            weights=self.array("weights", rows) if self._sizes_bytes["weights"] else None,
            groups=self.array("groups", rows) if self._sizes_bytes["groups"] else None,
        )

    def sample(self, rows: int) -> Batch:
        """About so many rows from all over, in random order."""
        size = -(-rows // _SAMPLE_RUNS)
        starts = np.arange(0, self.count, max(size, self.count // _SAMPLE_RUNS))
        batch = self.read(np.column_stack((starts, np.minimum(starts + size, self.count))))
        return batch.take(np.random.default_rng(0).permutation(len(batch)))

    def column(self, name: str, stop: int, start: int = 0) -> Iterator[Array]:
        """The labels, any weights or the dense values of these rows, a chunk at a time."""
        if name == "dense" or self._sizes_bytes[name]:
            for first in range(start, stop, self.chunk_rows):
                span = np.array([(first, min(first + self.chunk_rows, stop))])
                yield self.dense(span) if name == "dense" else self.array(name, span)

    def dense(self, spans: Array) -> Array:
        values = self.array("dense", spans * self._features)
        return values.reshape(int(np.diff(spans).sum()), self._features)

    def crc32(self, rows: int) -> int:
        """Of the labels of the first rows, then their dense values, keys, values and weights."""
        bags = rows * self._slots
        if self._sizes_bytes["offsets"]:
            [bags] = self.array("offsets", np.array([(bags, bags + 1)]))
        counts = {"labels": rows, "dense": rows * self._features, "keys": bags, "values": bags}
        counts["weights"] = rows
        crc32, step = 0, _CHUNK_BYTES // 32
        for name, count in counts.items():
            for start in range(0, count if self._sizes_bytes[name] else 0, step):
                span = np.array([(start, min(start + step, count))])
                crc32 = zlib.crc32(self.array(name, span).data, crc32)
        return crc32

    def array(self, name: str, spans: Array) -> Array:
        parts = self._parts(name, spans)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _parts(self, name: str, spans: Array) -> list[Array]:
        dtype = np.dtype(_DTYPES[name])
        with (self.folder / name).open("rb") as file:
            return [
                np.frombuffer(os.pread(file.fileno(), stop - start, start), dtype)
                for start, stop in (spans * dtype.itemsize).tolist()
            ]


def map_rows(folder: Path) -> Batch:
    """The rows stay readable if this machine deletes the folder, but not if another does."""
    shape = json.loads((folder / "shape.json").read_text())
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in _DTYPES.items()}
    arrays["dense"] = arrays["dense"].reshape(len(arrays["labels"]), shape["features"])
    absent: dict[str, Any] = {name: None for name in _OPTIONAL if not len(arrays[name])}
    return Batch(slots=shape["slots"], **arrays | absent)


def _mapped(file: Path, dtype: str) -> Array:
    facts = file.stat()
    if not facts.st_size:
        return np.empty(0, dtype)
    if (mapping := _mappings.get(key := (facts.st_dev, facts.st_ino, facts.st_size))) is None:
        with file.open("rb") as stream:
            # The mapping keeps the lock, and with it the cache from removing the file.
            locked(stream.fileno(), alone=False)
            _mappings[key] = mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, dtype)


def release_pages() -> None:
    """Leave the rows read so far to the file cache, so that they do not count as our memory."""
    for mapping in _mappings.values():
        mapping.madvise(mmap.MADV_DONTNEED)
