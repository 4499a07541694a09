"""How many more samples large batches and stale gradients need, measured in one process."""

from dataclasses import dataclass, replace
from typing import Self

from psbench.bench import RunSettings
from psbench.cluster.devices import Devices
from psbench.config import COMMON, listed, option, whole_number
from psbench.data.dataset import Dataset
from psbench.models.task import Task

_CAP_FACTOR = 8
_BATCH_FACTORS, _DELAYS = (8, 64, 512), (8, 32, 128)
_LARGEST_USUAL_BATCH = 2**19
_FEWEST_ROUNDS = 4  # of updates, or of delays, that a default run has room for


@dataclass(frozen=True, kw_only=True)
class LearnSettings(RunSettings):
    """Of `psbench learn`."""

    batches: str | None = option(
        None, "Global batches, or none. Default: 8, 64 and 512 × --batch-size.", group=COMMON
    )
    delays: str | None = option(
        None, "Staleness in updates, or none. Default: 8,32,128.", group=COMMON
    )
    cap: int | None = option(
        None,
        f"Samples after which a run is given up. Default: {_CAP_FACTOR} × --samples.",
        least=1,
        most=2**53,
        group=COMMON,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ladder()

    def ladder(self) -> tuple[list[int], list[int]]:
        """The batches and the delays. Those that the user did not give fit into the cap."""
        batch, room = self.batch_size or 1, (self.cap or 0) // _FEWEST_ROUNDS
        largest = min(room, _LARGEST_USUAL_BATCH)
        batches = [batch * factor for factor in _BATCH_FACTORS if batch * factor <= largest]
        delays = [delay for delay in _DELAYS if batch * delay <= room]
        return (
            _numbers("--batches", self.batches, batches, 2**22),
            _numbers("--delays", self.delays, delays, 4096),
        )

    def fresh_rows(self, samples: int) -> int:
        return max(samples, self.cap or _CAP_FACTOR * samples)

    def resolved(self, dataset: Dataset, task: Task, devices: Devices, ranks: int) -> Self:
        settings = super().resolved(dataset, task, devices, ranks)
        return replace(settings, cap=self.fresh_rows(settings.samples or 0))


def _numbers(flag: str, text: str | None, usual: list[int], most: int) -> list[int]:
    if text is None:
        return usual
    words = [] if text.strip().lower() == "none" else listed(text) or [""]
    return sorted({whole_number(flag, word, 1, most) for word in words})
