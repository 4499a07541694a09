"""What a training scores: on held-out rows, or on new rows before it trains on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psbench.cluster.group import Group
from psbench.data.batch import Batch
from psbench.data.dataset import release_pages
from psbench.data.metrics import mean
from psbench.data.objectives import BINARY
from psbench.data.source import Progress
from psbench.errors import DivergedError
from psbench.metric import GROUP_AUC, Metric
from psbench.models import BuiltIn
from psbench.models.base import Model
from psbench.runtime.loop import gathered_logits, in_batches
from psbench.runtime.placement import Session
from psbench.runtime.plan import Plan
from psbench_kernels import Array

# So many rows, and their `loss`, `score`, `AUC`, `calibration` and `constant`, where defined.
Part = tuple[int, dict[str, float]]

_SHIFT_ROWS, _USUAL_SHIFT, _NEWTON_STEPS = 2**15, 0.1, 5
_WORSE = 1.1
_MOST_POOLED = 2**22  # rows whose outputs are held, to be scored together


@dataclass(frozen=True, kw_only=True)
class Score:
    samples: int  # trained on
    rows: int
    held_out: bool
    metric: Metric
    score: float | None
    loss_name: str
    loss: float
    others: dict[str, float]
    constant_loss: float | None = None  # of the best prediction that is the same for all rows
    best: "Score | None" = None  # of earlier weights, if they did better

    @property
    def merit(self) -> tuple[float, float]:
        return self.metric.merit(self.score), -self.loss

    @property
    def doubt(self) -> str | None:
        if not self.constant_loss or self.loss < _WORSE * self.constant_loss:
            return None
        return (
            f"a constant prediction would do better, with {self.loss_name} "
            f"{self.constant_loss:.4f}. Check the labels and the order of the rows, or try "
            "another --lr or --epochs"
        )

    def __str__(self) -> str:
        why = " (one class)" if self.score is None and not self.metric.own else ""
        figures = [self.metric.at(self.score) + why, f"{self.loss_name} {self.loss:.4f}"]
        figures += [f"{name} {value:.4f}" for name, value in self.others.items()]
        rows = f"held-out rows after {self.samples:,} samples"
        rows = rows if self.held_out else "new rows before training on them"
        return f"{', '.join(figures)}, on {self.rows:,} {rows}"


@dataclass
class Scorer:
    """All but `combined` is collective over the members."""

    plan: Plan[Any]
    model: Model
    members: Group

    def on(self, session: Session, rows: Batch, shift: float = 0.0) -> Part:
        return self._part(rows, self._outputs(session, rows) + np.float32(shift))

    def shift(self, session: Session) -> float:
        """For a built-in model's logits, so that it predicts its training rows' rate.

        The last few updates move all predictions by several percent. This is the most likely
        correction, given that it is small; so few rows can say little.
        """
        plan, rows = self.plan, self.plan.dataset.train
        if not (plan.settings.data and plan.objective == BINARY and isinstance(plan.task, BuiltIn)):
            return 0.0
        sample = rows.slice(0, min(len(rows), _SHIFT_ROWS))  # they are shuffled
        logits, shift = self._outputs(session, sample).astype(np.float64), 0.0
        if len(logits) and np.isfinite(logits).all():
            weights = rows.labels if rows.weights is None else rows.weights  # their mean is 1
            rate = weights.sum(dtype=float, where=rows.labels > 0) / len(rows)
            prior = 1 / (_USUAL_SHIFT**2 * len(rows))
            for _ in range(_NEWTON_STEPS):
                chances = BINARY.expected(logits + shift)
                slope = mean(chances * (1 - chances), sample.weights) + prior
                shift += np.clip(
                    (rate - mean(chances, sample.weights) - prior * shift) / slope, -1, 1
                )
        return self.members.broadcast(float(shift))

    def ahead(self, session: Session, progress: Progress) -> list[Part]:
        """Of the training rows, by the weights that were loaded.

        Scoring between steps would flatter a day: it is shuffled, and its rows resemble each other.
        """
        rows, parts = self.plan.dataset.train, list[Part]()
        for own in in_batches(rows, _MOST_POOLED):
            progress("scoring the new rows", len(parts) * _MOST_POOLED / len(rows))
            parts.append(self.on(session, own, self.model.shift))
            release_pages()
        return parts

    def combined(self, parts: list[Part], samples: int) -> Score:
        figures = {}
        for name in dict.fromkeys(name for _, own in parts for name in own):
            values, rows = zip(*((own[name], n) for n, own in parts if name in own), strict=True)
            figures[name] = float(np.average(values, weights=rows))
        return Score(
            samples=samples,
            rows=sum(rows for rows, _ in parts),
            held_out=bool(len(self.plan.dataset.test)),
            metric=self.plan.metric,
            score=figures.pop("score", None),
            loss_name="loss" if self.plan.task.loss else self.plan.objective.loss_name,
            loss=figures.pop("loss"),
            constant_loss=figures.pop("constant", None),
            others=figures,
        )

    def _outputs(self, session: Session, rows: Batch) -> Array:
        """Only the first worker has any."""
        logits = session.run(lambda strategy: gathered_logits(strategy, self.model, rows))
        return np.empty(0) if logits is None else logits

    def _part(self, rows: Batch, outputs: Array) -> Part:
        figures = self.members.broadcast(
            self.members.together(lambda: self._figures(rows, outputs))
        )
        if "loss" not in figures:
            raise DivergedError("its predictions are not finite")
        return len(rows), figures

    def _figures(self, rows: Batch, outputs: Array) -> dict[str, float]:
        plan = self.plan
        figures = dict(zip(("score", "loss"), plan.scores(rows, outputs), strict=True))
        if figures["loss"] is not None and plan.objective == BINARY and not plan.task.loss:
            labels, logits = rows.labels.ravel(), outputs.ravel()
            if plan.metric == GROUP_AUC:
                figures["AUC"] = BINARY.score(labels, logits, rows.weights)
            if actual := mean(labels, rows.weights):
                figures["calibration"] = mean(BINARY.expected(logits), rows.weights) / actual
        if figures["loss"] is not None and plan.dataset.encoding and not plan.task.loss:
            figures["constant"] = plan.objective.constant_loss(rows.labels.ravel(), rows.weights)
        return {name: value for name, value in figures.items() if value is not None}
