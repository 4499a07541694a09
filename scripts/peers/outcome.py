"""What one measurement of one side gives."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Outcome:
    samples_per_s: float | None = None
    bytes_per_s: float | None = None
    auc: float | None = None
    norm: float | None = None  # of the first batch's rows after training: kernels have no AUC
    threads: int | None = None  # where psbench chose them


class Stopped(Exception):
    """Why a side could not be measured. The others go on."""
