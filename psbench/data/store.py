"""Rows as flat files, which all ranks of a machine map and so hold only once."""

import json
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakSet

import numpy as np

from psbench.data.batch import Batch
from psbench_kernels import Array

_DTYPES = {"labels": "f4", "dense": "f4", "keys": "u8", "offsets": "i8", "values": "f4"}
_CHUNK_BYTES = 8 << 20
_mappings: WeakSet[mmap.mmap] = WeakSet()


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
                    # This starts the disk on them now. Being dirty, they stay in memory.
                    os.posix_fadvise(file.fileno(), flushed[name], pending, os.POSIX_FADV_DONTNEED)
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
        self._folder, self._slots, self._features = folder, shape["slots"], shape["features"]
        self._sizes_bytes = {name: (folder / name).stat().st_size for name in _DTYPES}
        self.count = self._sizes_bytes["labels"] // 4
        self.chunk_rows = max(1, _CHUNK_BYTES * self.count // sum(self._sizes_bytes.values()))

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
        )

    def dense(self, spans: Array) -> Array:
        values = self.array("dense", spans * self._features)
        return values.reshape(int(np.diff(spans).sum()), self._features)

    def crc32(self, rows: int) -> int:
        """Of the labels of the first rows, then their dense values, keys and keys' values."""
        bags = rows * self._slots
        if self._sizes_bytes["offsets"]:
            [bags] = self.array("offsets", np.array([(bags, bags + 1)]))
        counts = {"labels": rows, "dense": rows * self._features, "keys": bags, "values": bags}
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
        with (self._folder / name).open("rb") as file:
            return [
                np.frombuffer(os.pread(file.fileno(), stop - start, start), dtype)
                for start, stop in (spans * dtype.itemsize).tolist()
            ]


def map_rows(folder: Path) -> Batch:
    """The rows stay readable after the folder is deleted."""
    shape = json.loads((folder / "shape.json").read_text())
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in _DTYPES.items()}
    dense = arrays.pop("dense").reshape(len(arrays["labels"]), shape["features"])
    optional = {name: arrays[name] for name in ("offsets", "values") if len(arrays[name])}
    return Batch(
        labels=arrays["labels"], dense=dense, keys=arrays["keys"], slots=shape["slots"], **optional
    )


def _mapped(file: Path, dtype: str) -> Array:
    if not file.stat().st_size:
        return np.empty(0, dtype)
    with file.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings.add(mapping)
    return np.frombuffer(mapping, dtype)


def release_pages() -> None:
    """Leave the rows read so far to the file cache, so that they do not count as our memory."""
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)
