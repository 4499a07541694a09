"""Rows as flat files, which all ranks of a machine map and so hold only once."""

import json
import mmap
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakSet

import numpy as np

from psbench.data.batch import Batch
from psbench_kernels import Array

_DTYPES = {"labels": "f4", "dense": "f4", "keys": "u8", "offsets": "i8", "values": "f4"}
_mappings: WeakSet[mmap.mmap] = WeakSet()


def write_rows(folder: Path, batches: Iterable[Batch]) -> None:
    """There must be a batch, though it may be empty."""
    folder.mkdir()
    occurrences, one_key_a_bag = 0, True
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        for batch in batches:
            arrays = {name: getattr(batch, name) for name in _DTYPES}
            if batch.offsets is not None:
                one_key_a_bag &= bool((np.diff(batch.offsets) == 1).all())
                first = 1 if files["offsets"].tell() else 0
                arrays["offsets"] = (batch.offsets - batch.offsets[0] + occurrences)[first:]
            occurrences += len(batch.keys)
            for name, array in arrays.items():
                if array is not None:
                    files[name].write(np.ascontiguousarray(array, _DTYPES[name]).tobytes())
    if one_key_a_bag:
        (folder / "offsets").write_bytes(b"")
    shape = {"slots": batch.slots, "features": batch.dense.shape[1]}
    (folder / "shape.json").write_text(json.dumps(shape))


def map_rows(folder: Path) -> Batch:
    """The rows stay readable after the folder is deleted."""
    shape = json.loads((folder / "shape.json").read_text())
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in _DTYPES.items()}
    return Batch(
        labels=arrays["labels"],
        dense=arrays["dense"].reshape(len(arrays["labels"]), shape["features"]),
        keys=arrays["keys"],
        slots=shape["slots"],
        offsets=arrays["offsets"] if len(arrays["offsets"]) else None,
        values=arrays["values"] if len(arrays["values"]) else None,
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
