"""`--budget`: how long a whole run may take, and how that time is shared out."""

import math
import time

from psbench.bench import RunPlan
from psbench.cluster.group import Group
from psbench.config import budget_s, listed
from psbench.errors import counted
from psbench.strategies import FLAGS, STRATEGIES, declared

TUNING_SHARE = 0.45  # of the time that is left when tuning starts
MOST_ROUNDS = 200
_ROUNDS = 16  # in which every strategy trains for the pilot's length, that must fit
_MOST_DOUBLINGS = 4  # of the usual length, either way
_MOST_EPOCHS = 4  # of a file, unless the usual length is more


class Budget:
    """The first rank's clock, so that all ranks decide alike. Without a text, it never ends."""

    def __init__(self, everyone: Group, text: str | None) -> None:
        self.seconds = budget_s(text) if text else math.inf
        self._everyone, self._started = everyone, time.monotonic()

    def spent_s(self) -> float:
        """Collective."""
        return float(self._everyone.broadcast(time.monotonic() - self._started))

    def left_s(self) -> float:
        """Collective."""
        return self.seconds - self.spent_s()

    def share_spent(self) -> float:
        return min(1.0, (time.monotonic() - self._started) / self.seconds)


def fitting_samples(plan: RunPlan, round_s: float, left_s: float) -> int:
    """The usual length times a power of two, so that a little noise leaves the target as it is.

    All strategies together take `round_s` for the usual length.
    """
    usual = plan.settings.samples or 1
    doublings = round(math.log2(max(left_s, 1) / _ROUNDS / round_s)) if round_s else 0
    samples = max(1, round(usual * 2 ** max(-_MOST_DOUBLINGS, min(doublings, _MOST_DOUBLINGS))))
    if plan.settings.generated:
        return samples
    return min(samples, max(usual, _MOST_EPOCHS * len(plan.dataset.train)))


def announcement(plan: RunPlan, left_s: float) -> str:
    settings, left_s = plan.settings, max(left_s, 0)
    steps = [f"train on {settings.samples:,} samples in each run"]
    if settings.cap:
        steps = [f"race to the target, up to {settings.cap:,} samples a run"]
    if settings.searched:
        own = {name for each in listed(settings.strategies) for name in declared(STRATEGIES[each])}
        used = [name for name in settings.searched if name in own or name not in FLAGS]
        names = ", ".join(name.replace("_", " ") for name in used)
        steps.insert(0, f"tune for up to {TUNING_SHARE * left_s:.0f} s ({names})")
    if settings.target is None:
        steps.insert(0, f"set the target on {settings.samples:,} samples")
    return (
        f"the plan for the {left_s:.0f} s left: {'; '.join(steps)}; run "
        f"{counted(settings.repeats, 'round')} of all, and then of the leaders until they part or "
        "the time is up"
    )
