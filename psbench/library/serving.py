"""A saved model that predicts raw rows in the caller's own process."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from psbench.checkpoint.folder import Manifest, retried
from psbench.checkpoint.mapped import MappedTable
from psbench.checkpoint.pieces import saved_planes
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset
from psbench.data.requests import Request, Requests
from psbench.data.unseen import notes_on_range, notes_on_unseen
from psbench.data.vocabulary import Vocabulary
from psbench.errors import InputError
from psbench.importing import imported
from psbench.library import encodings
from psbench.models import BuiltIn
from psbench.models.base import Design
from psbench.models.saved import Saved
from psbench.models.task import DataShape, Task
from psbench.runtime.growing import vocabulary_in
from psbench.runtime.state import read_state
from psbench.tables.backend import cpu_backend
from psbench.tables.ctr import Ctr
from psbench.tables.spec import MEMBER_SHIFT
from psbench_kernels import Array

TaskFunction = Callable[[DataShape], Task]

_BATCH = 1024
_CHECKED_ROWS = 200  # the first that a model is asked about
_LEAST_MAPPED_BYTES = 2**26


def load(
    path: str | os.PathLike[str],
    model: str | TaskFunction | None = None,
    *,
    mapped: bool | None = None,
) -> "Predictor":
    """A checkpoint or an export, ready to predict. It needs no MPI and no training data.

    A model of your own needs the function that makes its task, or its name as `module:function`.
    A table is `mapped`, and not read, if it is over 64 MB.
    """
    return Predictor(Path(path), model, mapped)


class Predictor:
    """What `load` returns. Several threads may call it."""

    def __init__(self, path: Path, model: str | TaskFunction | None, mapped: bool | None) -> None:
        self._function = imported("model", model) if isinstance(model, str) else model
        self._mapped, self._path, self._version = mapped, path.absolute(), object()
        self._turn, self._refreshing = threading.Lock(), threading.Lock()
        self.refresh()

    @property
    def columns(self) -> list[str]:
        """Those that a row needs."""
        return list(self._loaded.requests.names)

    @property
    def classes(self) -> list[str]:
        """Of the label. The second of two is the one whose probability `predict` gives."""
        return list(self._loaded.encoding.spellings or self._loaded.encoding.classes)

    def predict(self, rows: Any) -> Any:
        """For each row a probability, a number, or each class's probability, as `infer` writes.

        `rows` is a data frame or a list of dicts. One dict by itself gives one result.
        """
        if isinstance(rows, Mapping):
            return self.predict([rows])[0]
        loaded = self._loaded
        request, parts = loaded.requests.of(rows), []
        for start in range(0, request.rows, _BATCH):
            with self._turn:
                parts.append(loaded.predictions(request.slice(start, start + _BATCH)))
        return np.concatenate(parts) if parts else np.empty((0, *loaded.objective.shape))

    def refresh(self, path: str | os.PathLike[str] | None = None) -> bool:
        """Take up what was last saved there, or at this other path. Returns whether it is new.

        Until then, and if it fails, `predict` goes on with the model that it has.
        """
        with self._refreshing:
            own = self._path if path is None else Path(path).absolute()

            def take_up(manifest: Manifest | None) -> bool:
                version = own, manifest or own.stat().st_mtime_ns
                if is_new := version != self._version:
                    self._loaded = _Loaded(own, manifest, self._function, self._mapped)
                    self._path, self._version = own, version
                return is_new

            if own.is_file():
                return take_up(None)
            return retried(own, lambda: Manifest.read(own), take_up)


class _Loaded:
    """One checkpoint or, without a manifest, one export."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest | None,
        function: TaskFunction | None,
        mapped: bool | None,
    ) -> None:
        settings = manifest.training.settings if manifest else {}
        self._shift = manifest.training.shift if manifest else 0.0
        state = read_state(path, manifest) if manifest else {}
        vocabulary = vocabulary_in(state, manifest.training) if manifest else None
        vocabulary = vocabulary or encodings.stored_at(path)
        if not vocabulary.encoding:
            raise InputError(f"{path} holds no encoding. Train with --data or psbench.Data.")
        self.encoding, self.requests = vocabulary.encoding, Requests(vocabulary.encoding)
        self._vocabulary, self._first = vocabulary, self.requests.of([])

        example = self._scaled(
            self.requests.raw(self.requests.of([dict.fromkeys(self.requests.names)]))
        )
        task = _task(path, function, bool(state or not manifest), example, vocabulary)
        self.objective, self._is_raw = task._predicting(self.encoding.objective), bool(task.loss)
        design = Design(
            example=example,
            backend=cpu_backend(),
            dtype="float32",
            width=settings.get("width", 0),
            ctr=Ctr(cvm=settings["cvm"] == "on") if settings.get("table") == "ctr" else None,
            objective=self.objective,
            name=settings.get("model", ""),
            vocabulary=vocabulary,
        )
        self._saved = _saved(path, manifest, state, mapped) if manifest else Saved(export=path)
        self._outputs = task._served(design, self._saved)
        self._outputs(example)  # so that no request waits for a compiler

    def predictions(self, request: Request) -> Array:
        batch = self._scaled(self.requests.raw(request))
        if self._first.rows < _CHECKED_ROWS:
            self._first = self._first.joined(request)
            for note in self._notes() if self._first.rows >= _CHECKED_ROWS else []:
                warnings.warn(f"{note}.", stacklevel=3)
        outputs = self._outputs(batch).astype(np.float64) + self._shift
        if outputs.shape[:1] != (len(batch),) or not np.isfinite(outputs).all():
            raise InputError("the model gives no finite output for each of these rows.")
        if self._is_raw:
            return outputs
        return self.objective.expected(outputs.reshape(len(batch), *self.objective.shape))

    def _scaled(self, raw: Batch) -> Batch:
        return replace(raw, dense=self.encoding.scaled(raw.dense).astype(np.float32))

    def _notes(self) -> list[str]:
        """A request is often written in another way than the logs were."""
        sample, tables = self.requests.raw(self._first), list(self._saved.rows.values())
        notes = notes_on_range(sample.dense, self.encoding) + self._vocabulary.notes_on(sample)
        if len(tables) == 1 and not self._vocabulary.in_use:
            seen = np.count_nonzero(tables[0](sample.keys), axis=1) > 0
            notes += notes_on_unseen(sample, seen, self.encoding, "these rows")
        return notes


def _task(
    path: Path, function: TaskFunction | None, is_own: bool, example: Batch, vocabulary: Vocabulary
) -> Task:
    if is_own != callable(function):
        raise InputError(
            f"{path} holds a model of your own. Give load() the function that makes its task."
            if is_own
            else f"{path} holds a built-in model. Give load() no other."
        )
    if function is None:
        return BuiltIn()
    rows = Dataset(train=example, validation=example, test=example, encoding=vocabulary.encoding)
    if not isinstance(task := function(DataShape._of(rows, vocabulary)), Task):
        raise InputError("the model's function must return a psbench.torch.Task or .jax.Task.")
    return task


def _saved(folder: Path, manifest: Manifest, state: dict[str, Any], mapped: bool | None) -> Saved:
    saved = Saved(weights=state.get("weights", {}), registered=state.get("registered", {}))
    for name, own in manifest.tables.items():
        if own.shape.sparse:
            is_large = sum(piece.size_bytes for piece in own.pieces) > _LEAST_MAPPED_BYTES
            table = MappedTable(folder, own, is_large if mapped is None else mapped)
            for place, member in enumerate(state.get("members", {}).get(name, [name])):
                saved.rows[member] = _of_member(table, place)
        elif not state:
            saved.weights[name] = saved_planes(folder, own)[0].copy()
    return saved


def _of_member(table: MappedTable, place: int) -> Callable[[Array], Array]:
    high_bits = np.uint64(place << MEMBER_SHIFT)
    return (lambda ids: table.rows(ids | high_bits)) if place else table.rows
