"""Starting from a checkpoint: what a run takes from it, and what it may not change."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from psbench.checkpoint.folder import Manifest, Training, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.topology import Cluster
from psbench.config import flag
from psbench.data.dataset import Dataset
from psbench.data.source import FITTING
from psbench.data.unseen import SAMPLE_ROWS, notes_on_unseen
from psbench.errors import InputError
from psbench.models.base import Model
from psbench.runtime import saving
from psbench.runtime.footprint import table_bytes
from psbench.runtime.growing import grown, vocabulary_in
from psbench.runtime.placement import Placement, Session, required
from psbench.runtime.plan import Plan, load_dataset
from psbench.runtime.settings import Settings, overlay
from psbench.runtime.state import ModelState, State, read_state, require_registered_fit
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import TrainSettings

Outcome = TypeVar("Outcome")

BEST = "best"  # the subfolder of a checkpoint that has the best weights of several epochs
# The weights mean nothing under another value of one of these.
_FIXED = (
    "workload",
    "skew",
    "model",
    "width",
    "table",
    "cvm",
    "optimizer",
    "sparse_optimizer",
    "seed",
)
# These suit one number of ranks.
_PLACEMENT = ("servers", "server_nodes", "ranks_per_trainer")
# These suit one set of rows.
_OF_THE_ROWS = ("data", "test_data", "format", "max_rows", "samples", "epochs", "warmup_samples")
_NOT_SAVED = ("checkpoint", "resume", "timeout", "validation_rows")


def saved_settings(asked: TrainSettings, resolved: TrainSettings) -> dict[str, Any]:
    """Enough to continue the same run from any working folder."""
    kept = replace(resolved, device=asked.device)
    if asked.epochs:  # how many rows are generated depends on which of the two was given
        kept = replace(kept, epochs=asked.epochs, samples=None)
    settings = {name: value for name, value in kept.flat().items() if name not in _NOT_SAVED}
    for name in ("data", "test_data", "cache_dir", "init_from"):
        settings[name] = settings[name] and _absolute(settings[name])
    return settings


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def inherit(
    saved: Training, given: dict[str, Any], ranks: int, but: Collection[str] = ()
) -> TrainSettings:
    """The settings given, and the checkpoint's for the rest."""
    known = set(TrainSettings.declared()).difference(but)
    if ranks != saved.ranks:
        known.difference_update(_PLACEMENT)
    stored = {name: value for name, value in saved.settings.items() if name in known}
    settings = overlay(stored, given)
    if saved.encoding and settings.get("data") and not settings.get("key_version"):
        settings["key_version"] = saved.encoding.key_version
    return TrainSettings.of(**settings)


def going_on(
    folder: Path, saved: Training, given: dict[str, Any], ranks: int, anew: bool
) -> TrainSettings:
    """The settings for resuming this checkpoint, or for training it `anew`, on other rows."""
    if not saved.settings:
        raise InputError(f"the checkpoint in {folder} is of a program's own loop. Load it there.")
    if ":" in (saved.settings.get("model") or ""):
        require_named_model(folder, saved, given.get("model"))
    if anew and bool(saved.encoding) != bool(given.get("data")):
        remedy = "Give the new rows as --data" if saved.encoding else "Drop --data or --init-from"
        origin = "a file" if saved.encoding else "no file"
        raise InputError(f"the checkpoint in {folder} was trained on {origin}. {remedy}.")
    begun = saved.settings.get("init_from")
    if not (anew or _absolute(given.get("init_from") or begun or "") == _absolute(begun or "")):
        raise InputError(
            f"the checkpoint in {folder} did not start from {given['init_from']}. Drop --init-from "
            "to resume it, or train into another folder."
        )
    return inherit(saved, given, ranks, _OF_THE_ROWS if anew else ())


def new_rows(cluster: Cluster, folder: Path, saved: Training, settings: TrainSettings) -> Dataset:
    """Collective. By the checkpoint's encoding. A script may repeat the flags that made that."""
    assert saved.encoding is not None
    before = saved.settings | {"key_version": saved.encoding.key_version}
    same: dict[str, Any] = {n: None for n in FITTING if getattr(settings, n) == before.get(n)}
    dataset = load_dataset(cluster, replace(settings, **same), saved.encoding)
    if dataset.crc32 == saved.data_crc32 and not saved.samples < (saved.total or 0):
        note = f"{folder} was trained on these very rows, so their score flatters it"
        dataset = replace(dataset, notes=[*dataset.notes, note])
    return with_saved_vocabulary(cluster, folder, saved, dataset, grow=True)


def require_same_model(folder: Path, saved: Training, settings: TrainSettings) -> None:
    for name in _FIXED:
        # A setting that is newer than the checkpoint had its default.
        before = saved.settings.get(name, getattr(Settings, name))
        if before != getattr(settings, name):
            was, now = (
                f"no {flag(name)}" if value is None else f"{flag(name)} {value}"
                for value in (before, getattr(settings, name))
            )
            raise InputError(
                f"the checkpoint in {folder} was trained with {was}, and cannot go on with {now}. "
                "Leave that setting to the checkpoint, or train into another folder."
            )


def require_named_model(folder: Path, saved: Training, model: str | None) -> None:
    trained = saved.settings.get("model") or ""
    if (model or ":" in trained) and model != trained:
        raise InputError(
            f"the checkpoint in {folder} was trained with --model {trained}. Give that flag: "
            "psbench imports no model that only a checkpoint names."
        )


def with_saved_vocabulary(
    cluster: Cluster, folder: Path, saved: Training, dataset: Dataset, grow: bool
) -> Dataset:
    """Collective. New rows get the ids that the training rows had."""
    if ":" not in (saved.settings.get("model") or ""):
        return dataset
    everyone = cluster.everyone
    state = saving.from_newest(everyone, folder, partial(_state_of, everyone, folder, saved))
    earlier = vocabulary_in(state, saved)
    assert earlier is not None
    vocabulary = earlier.over(dataset.train, dataset.encoding, grow)
    notes = dataset.notes + earlier.notes_on(dataset.train)
    return replace(dataset, vocabulary=vocabulary, notes=notes)


def notes_on_keys(plan: Plan[Any], model: Model, strategy: Strategy) -> list[str]:
    """Collective over the workers. A key without a row reads as zeros."""
    rows, encoding, backend = plan.dataset.train, plan.dataset.encoding, strategy.backend
    sample = rows.slice(0, min(SAMPLE_ROWS, len(rows)))
    if not (encoding and model.keys(sample)):
        return []
    with closing(strategy.pull(model.keys(sample.on(backend)), train=False)) as pull:
        values, inverse = next(iter(pull.wait().rows.values()))
        seen = np.count_nonzero(backend.to_host(values)[backend.to_host(inverse)], axis=1) > 0
    strategy.flush()
    return notes_on_unseen(sample, seen, encoding, "these rows")


def require_same_data(folder: Path, saved: Training, dataset: Dataset) -> None:
    """A position in the stream of rows means nothing in another stream."""
    kinds = {own.label_kind for own in (saved.encoding, dataset.encoding) if own}
    if saved.data_crc32 != dataset.crc32 or len(kinds) > 1:
        raise InputError(
            f"the training rows differ from those of the checkpoint in {folder}, which came from "
            f"{saved.settings['data']}. Give the same data, or train into another folder."
        )


def best_in(ranks: Group, folder: Path) -> Training | None:
    """Collective."""
    if not ranks.broadcast(ranks.on_first(lambda: has_checkpoint(folder / BEST))):
        return None
    return saving.read_manifest(ranks, folder / BEST).training


def notes_on_weights(cluster: Cluster, folder: Path, saved: Training) -> list[str]:
    """Collective. For whoever may expect others."""
    if saved.samples < (saved.total or 0) and folder.name != BEST:
        return [f"the training in {folder} is at {saved.samples:,} of its {saved.total:,} samples"]
    if (best := best_in(cluster.everyone, folder)) and best.samples < saved.samples:
        return [f"{folder} has the last weights, and {folder / BEST} has some that scored better"]
    return []


def notes_on_label(plan: Plan[Any]) -> list[str]:
    positive = plan.dataset.encoding and plan.dataset.encoding.positive
    return [f"the model gives the probability of {positive!r}"] if positive else []


def place_strategy(plan: Plan[TrainSettings], name: str) -> Placement:
    """Collective. From now on its first worker reports progress, as rank 0 may have no role."""
    with required(f"--strategy {name}"):
        placement = plan.place(name, STRATEGIES[name])
    plan.cluster.speaker = placement.team.roles.workers[0]
    return placement


def require_memory(plan: Plan[Any], placement: Placement, keys: dict[str, int]) -> None:
    """Collective. Refuses tables with so many keys, if they cannot fit."""
    with required(f"--strategy {placement.name}"):
        table_bytes(plan, placement, keys)


def in_session(
    plan: Plan[Any],
    placement: Placement,
    model: Model,
    folder: Path,
    manifest: Manifest | None,
    work: Callable[[Session], Outcome],
) -> Outcome | None:
    """Collective. Workers and servers call `work`, while other ranks wait.

    Given a manifest, they first load the newest checkpoint of its training.
    """
    cluster, members = plan.cluster, placement.team.members

    def take_part() -> Outcome | None:
        if members is None:
            return None
        job = plan.job(placement, model, plan.settings.seed)
        with Session(
            placement.kind, replace(job, initial_rows=None) if manifest else job
        ) as session:
            try:
                if manifest:
                    load = partial(_load, plan, session, model, folder, manifest.training)
                    saving.from_newest(members, folder, load)
                return work(session)
            except InputError as error:
                refusal = error  # all have it, so they can still close the session together
        raise refusal

    return cluster.everyone.together(take_part)


def _load(
    plan: Plan[Any], session: Session, model: Model, folder: Path, saved: Training, newest: Manifest
) -> None:
    assert session.job.team.members is not None
    state = _state_of(session.job.team.members, folder, saved, newest)
    held = ModelState(
        session.job, session.holding, session.first_on_node, model.bundles, model.replica
    )
    if state:
        state = grown(state, held, vocabulary_in(state, saved), plan.dataset.vocabulary)
        held.require_fit(state)
        require_registered_fit(model.registered, state)
    held.load(folder, newest, state)
    model.shift = newest.training.shift
    for name, own in model.registered.items():
        own.load_state_dict(state["registered"][name])


def _state_of(ranks: Group, folder: Path, saved: Training, newest: Manifest) -> State:
    """Collective."""
    if (newest.training.encoding, newest.training.data_crc32) != (saved.encoding, saved.data_crc32):
        raise InputError(f"another training has replaced the checkpoint in {folder}. Start again.")
    return ranks.together(lambda: read_state(folder, newest))
