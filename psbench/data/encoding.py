"""How a file's columns became a model's inputs: all that is needed to treat new rows alike."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Encoding:
    names: list[str]  # one a column; empty where the file gave none
    roles: list[str]
    header: bool
    separator: str
    decimal_mark: str
    classes: list[str]  # negative, positive
    key_version: int
    mean: list[float]  # of each dense column, as `Scaling` has them
    deviation: list[float]

    def positions(self, role: str) -> list[int]:
        return [at for at, own in enumerate(self.roles) if own == role]
