"""How a file's columns became a model's inputs: all that is needed to treat new rows alike."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Encoding:
    names: list[str]  # one a column; empty where the file gave none
    roles: list[str]
    header: bool
    separator: str
    decimal_mark: str
    classes: list[str]  # negative, positive
    key_version: int
    mean: list[float]  # of each dense feature, as `Scaling` has them
    deviation: list[float]
    # The first checkpoints have none of these, and were all trained on delimited text.
    format: str = "csv"
    widths: list[int] = field(default_factory=list)  # the most values in a cell of each column

    def positions(self, role: str) -> list[int]:
        return [at for at, own in enumerate(self.roles) if own == role]

    def width(self, column: int) -> int:
        return self.widths[column] if self.widths else 1
