"""Starting from a checkpoint: what a run takes from it, and what it may not change."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from psbench.checkpoint.folder import Manifest, Training
from psbench.cluster.topology import Cluster
from psbench.config import flag
from psbench.data.dataset import Dataset
from psbench.data.source import KEY_VERSION
from psbench.errors import InputError
from psbench.models.base import Model
from psbench.runtime.placement import Placement, Session, required
from psbench.runtime.plan import Plan
from psbench.runtime.saving import Finish, load
from psbench.runtime.settings import Settings, overlay
from psbench.runtime.state import ModelState, read_state
from psbench.strategies import STRATEGIES
from psbench.training import TrainSettings

Outcome = TypeVar("Outcome")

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
_NOT_SAVED = ("checkpoint", "resume", "timeout", "validation_rows")


def read_manifest(cluster: Cluster, folder: Path) -> Manifest:
    """Collective."""
    manifest = cluster.everyone.together(lambda: Manifest.read(folder))
    if len(set(cluster.everyone.allgather(manifest.generation))) > 1:
        raise InputError(f"the ranks see different checkpoints in {folder}. Is one being saved?")
    encoding = manifest.training.encoding
    if encoding and encoding.key_version not in range(1, KEY_VERSION + 1):
        raise InputError(
            f"the checkpoint in {folder} has keys of hash version {encoding.key_version}, and this "
            f"psbench makes version {KEY_VERSION}. Use the release that wrote it."
        )
    return manifest


def saved_settings(asked: TrainSettings, resolved: TrainSettings) -> dict[str, Any]:
    """Enough to continue the same run from any working folder."""
    kept = replace(resolved, device=asked.device)
    if asked.epochs:  # how many rows are generated depends on which of the two was given
        kept = replace(kept, epochs=asked.epochs, samples=None)
    settings = {name: value for name, value in kept.flat().items() if name not in _NOT_SAVED}
    for name in ("data", "test_data", "cache_dir"):
        settings[name] = settings[name] and str(Path(settings[name]).expanduser().absolute())
    return settings


def inherit(saved: Training, given: dict[str, Any], ranks: int) -> TrainSettings:
    """The settings given, and the checkpoint's for the rest."""
    known = set(TrainSettings.declared())
    if ranks != saved.ranks:
        known.difference_update(_PLACEMENT)
    stored = {name: value for name, value in saved.settings.items() if name in known}
    settings = overlay(stored, given)
    if saved.encoding and settings.get("data") and not settings.get("key_version"):
        settings["key_version"] = saved.encoding.key_version
    return TrainSettings.of(**settings)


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
    cluster: Cluster, folder: Path, saved: Training, dataset: Dataset
) -> Dataset:
    """Collective. New rows get the ids that the training rows had."""
    if ":" not in (saved.settings.get("model") or ""):
        return dataset
    vocabulary, state = (
        dataset.new_vocabulary(),
        cluster.everyone.together(lambda: read_state(folder)),
    )
    vocabulary.load_state_dict(state["registered"]["vocabulary"])
    return replace(dataset, vocabulary=vocabulary)


def require_same_data(folder: Path, saved: Training, dataset: Dataset) -> None:
    """A position in the stream of rows means nothing in another stream."""
    kinds = {own.label_kind for own in (saved.encoding, dataset.encoding) if own}
    if saved.data_crc32 != dataset.crc32 or len(kinds) > 1:
        raise InputError(
            f"the training rows differ from those of the checkpoint in {folder}, which came from "
            f"{saved.settings['data']}. Give the same data, or train into another folder."
        )


def place_strategy(plan: Plan[TrainSettings], name: str) -> Placement:
    """Collective. From now on its first worker reports progress, as rank 0 may have no role."""
    with required(f"--strategy {name}"):
        placement = plan.place(name, STRATEGIES[name])
    plan.cluster.speaker = placement.team.roles.workers[0]
    return placement


def in_session(
    plan: Plan[Any],
    placement: Placement,
    model: Model,
    folder: Path,
    manifest: Manifest | None,
    work: Callable[[Session], Outcome],
) -> Outcome | None:
    """Collective. Workers and servers load any checkpoint and call `work`; other ranks wait."""
    cluster, members = plan.cluster, placement.team.members

    def take_part() -> Outcome | None:
        if members is None:
            return None
        job = plan.job(placement, model, plan.settings.seed)
        with Session(
            placement.kind, replace(job, initial_rows=None) if manifest else job
        ) as session:
            try:
                if manifest and (model.bundles or model.registered):
                    _load_own(session, model, folder)
                elif manifest:
                    load(members, session.holding, folder, manifest, session.first_on_node)
                return work(session)
            except InputError as error:
                refusal = error  # all have it, so they can still close the session together
        raise refusal

    return cluster.everyone.together(take_part)


def save_own(
    plan: Plan[Any], session: Session, model: Model, folder: Path, at: Training, compact: bool
) -> Finish:
    """A user's model is saved as the library saves it, so that their program can load it."""
    registered = {**model.registered, "vocabulary": plan.dataset.vocabulary}
    states = {name: own.state_dict() for name, own in registered.items() if own}
    return ModelState(session.job, session.holding, model.bundles).save(folder, states, at, compact)


def _load_own(session: Session, model: Model, folder: Path) -> None:
    members = session.job.team.members
    assert members is not None
    held = ModelState(session.job, session.holding, model.bundles)
    state = members.together(lambda: read_state(folder))
    held.require_fit(state)
    held.load(folder, state)
    for name, own in model.registered.items():
        own.load_state_dict(state["registered"][name])
