"""A metric's name and direction, which decide what a better score is."""

import math
from dataclasses import dataclass

from psbench.errors import InputError


@dataclass(frozen=True)
class Metric:
    """What a model's predictions are scored by."""

    name: str
    higher_is_better: bool = True
    own: bool = False  # whether it is the function of a user's task

    def merit(self, score: float | None) -> float:
        """Higher is better, whatever the metric."""
        if score is None:
            return -math.inf
        return score if self.higher_is_better else -score

    def reaches(self, score: float | None, target: float | None) -> bool:
        return target is not None and self.merit(score) >= self.merit(target)

    def text(self, score: float) -> str:
        return f"{score:.4f}" if 0.01 <= abs(score) < 100 or not score else f"{score:.5g}"

    def at(self, score: float | None) -> str:
        return f"{self.name} {'undefined' if score is None else self.text(score)}"

    def require_target(self, target: float, chance: float | None) -> None:
        if not math.isfinite(target):
            raise InputError(f"--target is {target}, but must be a number.")
        if self.reaches(chance, target):
            raise InputError(
                f"--target {target:g} is no better than chance, which is {self.at(chance)}. Give a "
                f"{'higher' if self.higher_is_better else 'lower'} one."
            )
        if self.name in ("AUC", "group AUC", "accuracy") and not self.own and target > 1:
            raise InputError(f"--target is {target:g}, but {self.name} is at most 1.")


AUC, GROUP_AUC = Metric("AUC"), Metric("group AUC")
