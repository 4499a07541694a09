"""One training under one strategy, from the start or from a checkpoint, saving as it goes."""

import math
import os
import time
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, repeat, tee
from pathlib import Path
from typing import Any, NamedTuple

from psbench import events
from psbench.checkpoint.folder import Manifest, Training, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.preemption import heeded
from psbench.cluster.topology import Cluster
from psbench.data.dataset import release_pages
from psbench.data.source import Progress, require_outside
from psbench.errors import DivergedError, InputError, SaveError
from psbench.models.base import Model
from psbench.runtime import loop, shrinking
from psbench.runtime.checkpointer import Checkpointer, Pause, Position, claim, interval
from psbench.runtime.footprint import keys_held
from psbench.runtime.growing import VOCABULARY
from psbench.runtime.placement import Placement, Session
from psbench.runtime.plan import Plan, make_plan
from psbench.runtime.saving import read_manifest
from psbench.runtime.settings import with_known_names
from psbench.runtime.state import ModelState
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy
from psbench.training import TrainingOptions, TrainSettings, resuming
from psbench.training.resuming import BEST, in_session, place_strategy
from psbench.training.schedule import Schedule, TimeLeft, next_stop
from psbench.training.scoring import Part, Score, Scorer

_REPORTS = 10  # of progress, in a whole run
# Further reports come by the clock: one once the kernels are compiled, one with the time left, and
# then a few an hour.
_REPORT_AFTER_S = (2.0, 5.0, 600.0)
_PROBE_ROWS = 1024  # held-out rows that show, at each stop, that the model still works
_OF_THE_SCORE = ("test_data", "eval_rows", "group")


class Stopped(NamedTuple):
    """By a signal, and saved."""

    samples: int


def train(cluster: Cluster, given: dict[str, Any], progress: Progress) -> Score | Stopped | None:
    """Collective. `given` holds the settings that the user gave. Idle ranks return None."""
    if not given.get("checkpoint"):
        raise InputError("train needs --checkpoint DIR, a folder to save the model in.")
    everyone, folder, manifest = cluster.everyone, Path(given["checkpoint"]), None
    interval("--save-every", given.get("save_every"))
    if everyone.broadcast(events.attempt() > 1):
        given = given | {"resume": True}
    if given.get("resume") and everyone.broadcast(
        everyone.on_first(lambda: has_checkpoint(folder))
    ):
        manifest = read_manifest(cluster.everyone, folder)
    # The checkpoint to load, if any: this training's own, or else an earlier one's.
    origin, loaded = folder, manifest
    if given.get("init_from") is not None and not manifest:
        origin = Path(given["init_from"])
        if os.path.realpath(origin) == os.path.realpath(folder):
            raise InputError("--init-from leaves its folder as it is. Give another --checkpoint.")
        loaded = read_manifest(cluster.everyone, origin)
    if loaded:
        settings = resuming.going_on(origin, loaded.training, given, cluster.size, not manifest)
        resuming.require_same_model(
            origin, loaded.training, settings := _with_known_names(settings)
        )
    else:
        settings = _with_known_names(TrainSettings.of(**given))

    for data in filter(None, (settings.data, settings.test_data)):
        everyone.on_first(partial(require_outside, data, "--checkpoint", folder))
    with claim(everyone, folder) as token:
        everyone.on_first(lambda: _require_only(folder, manifest))
        if loaded and not manifest:
            for note in resuming.notes_on_weights(cluster, origin, loaded.training):
                progress(f"note: {note}", 0)
        elif settings.resume and not manifest:
            progress(f"{folder} has no checkpoint yet: starting afresh", 0)
        progress("preparing the data", 0)
        dataset = None
        if loaded and settings.init_from and settings.data:
            dataset = resuming.new_rows(cluster, origin, loaded.training, settings)
        plan = make_plan(cluster, settings, dataset)
        if not plan.task._can_be_saved:
            raise InputError(f"to train {settings.model}, give its task an optimizer=.")
        if manifest:
            resuming.require_same_data(folder, manifest.training, plan.dataset)
        for note in plan.dataset.notes + resuming.notes_on_label(plan):
            progress(f"note: {note}", 0)
        start = Training(
            samples=manifest.training.samples if manifest else 0,
            ranks=cluster.size,
            settings=resuming.saved_settings(settings, plan.settings),
            encoding=plan.dataset.encoding,
            data_crc32=plan.dataset.crc32,
            total=plan.settings.samples,
            scores=manifest.training.scores if manifest and not len(plan.dataset.test) else [],
        )
        placement = place_strategy(plan, settings.strategy or "")
        resuming.require_memory(plan, placement, keys_held(plan))
        if loaded:
            resuming.require_memory(plan, placement, loaded.sparse_rows)
        run = _Run(
            plan=plan,
            placement=placement,
            model=plan.model(placement.backend),
            schedule=_schedule(settings, plan.settings.samples or 0, start.samples),
            folder=folder,
            token=token,
            start=start,
            progress=progress,
            was_finished=bool(manifest and manifest.training.total == start.samples),
        )
        # Ranks without a role pass a signal on too.
        with nullcontext() if placement.team.members else heeded():
            return in_session(plan, placement, run.model, origin, loaded, run.to_the_end)


@dataclass(kw_only=True)
class _Run:
    plan: Plan[TrainSettings]
    placement: Placement
    model: Model
    schedule: Schedule
    folder: Path
    token: str
    start: Training
    progress: Progress
    was_finished: bool  # by a run with fewer samples
    reached: int = 0  # samples

    @property
    def members(self) -> Group:
        assert self.placement.team.members is not None
        return self.placement.team.members

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.plan, self.model, self.members)

    def to_the_end(self, session: Session) -> Score | Stopped:
        position, total = self.start.samples, self.schedule.samples
        if position:
            self.progress(f"resuming at {position:,} of {total:,} samples", position / total)
        state = ModelState(
            session.job,
            session.holding,
            session.first_on_node,
            self.model.bundles,
            self.model.replica,
        )
        self._state, self._best = state, self._earlier_best()
        if position == total:
            return self._whole_score(session, position)
        if self.plan.settings.init_from and not position:
            notes = session.run(partial(resuming.notes_on_keys, self.plan, self.model))
            for note in notes or []:
                self.progress(f"note: {note}", 0)
            if not len(self.plan.dataset.test):
                self.start = replace(self.start, scores=self.scorer.ahead(session, self.progress))
        if self.was_finished:
            self._whole_score(session, position)
        every_s = interval("--save-every", self.plan.settings.save_every)[1]
        checkpointer = Checkpointer(self.members, self.start, every_s, self._save)
        try:
            with checkpointer:
                return self._in_legs(session, checkpointer)
        except DivergedError as error:
            kept = "Nothing is saved"
            if checkpointer.saved.samples:
                kept = f"The checkpoint at {checkpointer.saved.samples:,} samples is kept"
            raise DivergedError(
                f"{self.placement.name} diverged by {self.reached:,} samples: {error}. {kept}. "
                "Lower --lr."
            ) from error

    def _in_legs(self, session: Session, checkpointer: Checkpointer) -> Score | Stopped:
        test, total, settings = self.plan.dataset.test, self.schedule.samples, self.plan.settings
        rows, team = self.plan.dataset.train, self.placement.team
        probe = (test or rows).slice(0, min(len(test or rows), _PROBE_ROWS))
        in_step = team.workers if self.placement.kind.synchronous else team.trainer
        intervals = {
            "report": math.ceil(total / _REPORTS),
            "save": interval("--save-every", settings.save_every)[0],
            "shrink": settings.shrink_interval,
        }
        position, time_left = self.start.samples, TimeLeft(total)
        report_after_s = chain(_REPORT_AFTER_S, repeat(_REPORT_AFTER_S[-1]))
        while True:
            # After the first eight epochs, ever fewer are scored.
            epochs = 1 << max((position // len(rows)).bit_length() - 3, 0)
            intervals["epoch"] = len(rows) * epochs if len(test) else None
            stop, due = next_stop(position, total, self.placement.global_batch, intervals)
            pause = checkpointer.next_pause(in_step, time.monotonic() + next(report_after_s))
            reached = session.run(partial(self._advance, position, stop, pause))
            position = self.reached = self.members.broadcast(reached or 0)
            due = due if position == stop else set()
            if position == total and settings.bounds.any:  # or short days would never shrink
                due.add("shrink")
            if "shrink" in due:
                session.shrink()
            score = self.scorer.combined([self.scorer.on(session, probe)], position)
            loss = score.loss
            if position == total or "epoch" in due:
                score = self._whole_score(session, position)
                loss = score.loss if score.held_out else loss
            decision = checkpointer.decide(Position(position), position == total, "save" in due)
            line = f"{position:,} of {total:,} samples, {score.loss_name} {loss:.4f}"
            line += ", shrunk" * ("shrink" in due)
            if decision.finished:
                if score.doubt:
                    self.progress(f"note: {score.doubt}", 1)
                for name, census in shrinking.census(session.job, session.holding).items():
                    self.progress(f"table {name}: {census}", 1)
            if decision.finished or decision.preempted:
                self.progress(f"{line}, saved", position / total)
                return score if decision.finished else Stopped(position)
            line += ", saving" * decision.saving
            self.progress(line + time_left.at(position), position / total)

    def _advance(self, start: int, stop: int, pause: Pause, strategy: Strategy) -> int:
        """Train up to `stop`, or until the pause. Returns how far all samples are trained."""
        workers, size, done = strategy.workers, self.placement.global_batch, array("q")

        def until_due() -> Iterator[tuple[int, int]]:
            turns = loop.turns(strategy, start, stop, size)
            while not (done and pause.is_due()) and (bounds := next(turns, None)):
                done.extend(bounds)
                yield bounds

        self._train(strategy, start, until_due())
        pause.settle()
        # Asynchronous workers stop one by one, and some may have been dealt a turn already. The
        # batches that they skipped are made up for, to the end of the last update that was begun.
        position = Position(start).merged(workers, done)
        reached = min(stop, position.end + (start - position.end) % size)
        most = self.placement.batch_size
        skipped = [
            (at, min(at + most, gap.stop)) for gap in position.gaps(reached) for at in gap[::most]
        ]
        if skipped:
            self._train(strategy, start, skipped[workers.rank :: workers.size])
        release_pages()
        return reached

    def _train(self, strategy: Strategy, start: int, bounds: Iterable[tuple[int, int]]) -> None:
        size, (bounds, again) = self.placement.global_batch, tee(bounds)
        batches = (self.plan.dataset.samples(*batch, strategy.backend) for batch in bounds)
        updates = (first - (first - start) % size for first, _ in again)
        scales = (self.schedule.lr_scale(update, update + size) for update in updates)
        loop.train(strategy, self.model, batches, scales)

    def _save(self, at: Training) -> Future[None]:
        is_last = at.samples == self.schedule.samples
        at = replace(at, shift=self.model.shift * is_last)
        return self._state.save(self.folder, at, self._registered(), self.token, compact=is_last)

    def _registered(self) -> dict[str, Any]:
        registered = {**self.model.registered, VOCABULARY: self.plan.dataset.vocabulary}
        return {name: own.state_dict() for name, own in registered.items() if own}

    def _whole_score(self, session: Session, samples: int) -> Score:
        """At the end of an epoch or of the run. The best of those weights get a copy."""
        self.model.shift = self.scorer.shift(session)
        if not len(test := self.plan.dataset.test):
            return self.scorer.combined(self.start.scores, samples)
        part = self.scorer.on(session, test, self.model.shift)
        score, best = self.scorer.combined([part], samples), self._best
        if best and best.merit >= score.merit:
            return replace(score, best=best if best.merit > score.merit else None)
        if best or samples < self.schedule.samples:
            self._save_best(score, part)
        return score

    def _save_best(self, score: Score, part: Part) -> None:
        at = replace(self.start, samples=score.samples, scores=[part], shift=self.model.shift)
        with claim(self.members, folder := self.folder / BEST) as token:
            try:
                self._state.save(folder, at, self._registered(), token).result()
                self._best = score
            except SaveError as error:
                self.progress(f"note: {error}", score.samples / self.schedule.samples)

    def _earlier_best(self) -> Score | None:
        """If it was scored on the same rows."""
        if not (best := resuming.best_in(self.members, self.folder)):
            return None
        if not best.scores or best.data_crc32 != self.start.data_crc32:
            raise InputError(
                f"{self.folder / BEST} is where train keeps its best weights, but holds another "
                "training's. Move it."
            )
        same = all(best.settings.get(n) == self.start.settings[n] for n in _OF_THE_SCORE)
        return (
            self.scorer.combined(best.scores, best.samples) if same and self.start.samples else None
        )


def _with_known_names(settings: TrainSettings) -> TrainSettings:
    if settings.strategy is None:
        lack = f"{settings.checkpoint} has no checkpoint to resume, and " if settings.resume else ""
        raise InputError(f"{lack}train needs --strategy, one of {', '.join(STRATEGIES)}.")
    strategy = STRATEGIES.spelled(settings.strategy)
    settings = settings.for_strategies([STRATEGIES[strategy]])
    settings = replace(settings, strategy=strategy, validation_rows=0)
    settings = with_known_names(settings)
    from_a_file = (settings.data or settings.workload) and not settings.generated
    if from_a_file and not (settings.samples or settings.epochs):
        settings = replace(settings, epochs=1)
    return settings


def _require_only(folder: Path, resumed: Manifest | None) -> None:
    """Once the folder is claimed: it holds no checkpoint, or still the one to resume."""
    if has_checkpoint(folder) and Manifest.read(folder) != resumed:
        raise InputError(
            f"{folder} already holds a checkpoint. Add --resume to go on from it, or give "
            "another --checkpoint."
        )


def _schedule(settings: TrainingOptions, samples: int, done: int) -> Schedule:
    if done > samples:
        raise InputError(
            f"the checkpoint in {settings.checkpoint} is at {done:,} samples, past this run's "
            f"{samples:,}. --samples and --epochs count from the first start: raise yours."
        )
    if settings.warmup_samples > samples:
        raise InputError(
            f"--warmup-samples {settings.warmup_samples} is more than the run's {samples:,} "
            "samples. Lower it."
        )
    return Schedule(
        decay=settings.lr_schedule, warmup_samples=settings.warmup_samples, samples=samples
    )
