"""Keeping each model of a user's program to the encoding that it was trained with.

The user's loop carries batches from a `Data` to a model, out of our sight. So this module knows the
program's data and its models, and refuses data that no model can read.
"""

import base64
import gc
import os
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import safetensors

from psbench.checkpoint.folder import Manifest
from psbench.data.encoding import FEATURES
from psbench.data.vocabulary import Vocabulary
from psbench.errors import InputError
from psbench.runtime.growing import VOCABULARY, vocabulary_in
from psbench.runtime.state import read_state
from psbench.runtime.trees import decoded

# Both in the order of their making. A model has None until it has met data or been loaded.
models = WeakKeyDictionary[object, Vocabulary | None]()
sources = WeakKeyDictionary[object, Vocabulary]()


def vocabulary_of(model: object) -> Vocabulary | None:
    """Its batches may have been taken before it was wrapped."""
    return models.get(model) or _newest()


def give(ours: Vocabulary) -> None:
    """Call it before batches leave a `Data`."""
    for model, theirs in [*models.items()]:
        if theirs and not theirs.difference(ours):
            models[model] = max(ours, theirs, key=lambda own: own.in_use and sum(own.sizes))
            return
    if waiting := [model for model, theirs in models.items() if theirs is None]:
        models[waiting[0]] = ours
        return
    if _clashes(ours, models):
        gc.collect()
        if clashes := _clashes(ours, models):
            place = "the model's checkpoint, its export or its first psbench.Data"
            _refuse(clashes[0], f"{place}. For a new model, wrap that before taking batches")


def meeting(saved: Vocabulary | None) -> Vocabulary | None:
    """What a model will read that was saved with this: the program's data, if it has any."""
    if saved is None:
        ours = _newest()
        if ours and ours.encoding and ours.encoding.needs_version_3:
            raise InputError(
                "this model was saved without its encoding, as by an older psbench, which read "
                "these columns in another way. Give psbench.Data key_version=2."
            )
        return None
    for ours in reversed([*sources.values()]):
        if not saved.difference(ours):
            return ours if ours.in_use or not saved.in_use else saved
    if clashes := _clashes(saved, sources):
        _refuse(clashes[-1], "the model's folder or file")
    return saved


def in_export(path: str | os.PathLike[str]) -> Vocabulary | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            content = base64.b64decode((file.metadata() or {}).get(VOCABULARY, ""))
            if VOCABULARY in list(file.keys()):
                content = file.get_tensor(VOCABULARY).tobytes()
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"cannot load {path}: {error}. Give a model's folder, or the file that export() wrote."
        ) from error
    return Vocabulary.stored(decoded(content)) if content else None


def stored_at(path: str | os.PathLike[str]) -> Vocabulary:
    """In a checkpoint's folder, or in an export."""
    if (path := Path(path)).is_file():
        found = in_export(path)
    else:
        manifest = Manifest.read(path)
        found = vocabulary_in(read_state(path, manifest), manifest.training)
    if not (found and found.encoding):
        raise InputError(
            f"{path} holds no encoding. Save a model that was trained with --data or psbench.Data."
        )
    return found


def _newest() -> Vocabulary | None:
    return next(reversed([*sources.values()]), None)


def _clashes(ours: Vocabulary, others: WeakKeyDictionary[object, Any]) -> list[str]:
    """How it differs from those others that have some of its columns."""
    rivals = [own for own in others.values() if own and _columns(own) & _columns(ours)]
    return [what for own in rivals if (what := own.difference(ours))]


def _columns(vocabulary: Vocabulary) -> set[str]:
    own = vocabulary.encoding
    return {own.name(at).lower() for at in own.positions(*FEATURES)} if own else set()


def _refuse(what: str, place: str) -> NoReturn:
    raise InputError(
        f"the model was trained with another encoding than this psbench.Data has: they differ in "
        f"{what}. To read a file as the model does, give psbench.Data init_from= {place}."
    )
