"""How a file's columns become a model's inputs. It is fitted once, and belongs to the model."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from psbench.data.fields import label_class
from psbench.data.objectives import BINARY, Binary, Classes, Number, Objective
from psbench.data.times import ORDERS
from psbench_kernels import Array

FEATURES = "dense", "time", "categorical"  # the roles of the columns that a model reads
TIME_FEATURES = 5  # days since 1970, and a sine and a cosine each for the day and the week
_MARGIN = 1.0  # deviations by which a number may leave the range of the training rows
_YEAR_DAYS = 365


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """Raw features are the dense columns' values, then the times', and NaN where missing."""

    names: list[str]  # one a column; empty where the file gave none
    roles: list[str]
    header: bool
    separator: str
    decimal_mark: str
    classes: list[str]  # negative and positive, or all of many; none for a number
    key_version: int
    mean: list[float] = field(default_factory=list)  # of each raw feature, once it is compressed
    deviation: list[float] = field(default_factory=list)
    # The first checkpoints have none of these, and were all trained on delimited text.
    format: str = "csv"
    widths: list[int] = field(default_factory=list)  # the most values in a cell of each column
    label_kind: str = Binary.kind
    spellings: list[str] = field(default_factory=list)  # of the classes, in the training file
    label_mean: float = 0.0
    label_deviation: float = 1.0
    separators: list[str] = field(default_factory=list)  # by slot, of the ids in a cell
    tables: list[int] = field(default_factory=list)  # by slot: the first that has the same ids
    # From version 3.
    low: list[float] = field(default_factory=list)  # the bounds of each scaled feature
    high: list[float] = field(default_factory=list)
    flagged: list[int] = field(default_factory=list)  # raw features whose absence is a feature
    stratified: bool = False  # whether the held-out rows were taken from each class
    truths: list[str] = field(default_factory=list)  # by slot: true or false, as it spells them
    closed: list[int] = field(default_factory=list)  # slots that were always full, and never new
    date_orders: list[str] = field(default_factory=lambda: list(ORDERS))  # that fit its dates

    @property
    def objective(self) -> Objective:
        if self.label_kind == Number.kind:
            return Number(self.label_mean, self.label_deviation)
        return Classes(tuple(self.spellings)) if self.label_kind == Classes.kind else BINARY

    @property
    def positive(self) -> str | None:
        """The class whose probability a model of a binary label gives."""
        return (self.spellings or self.classes)[1] if self.label_kind == Binary.kind else None

    @property
    def needs_version_3(self) -> bool:
        """Whether an earlier version would have given other features, classes or training rows."""
        respelled = self.classes != [*map(label_class, self.classes)]
        return bool(self.flagged or "time" in self.roles or respelled or self.stratified)

    def positions(self, *roles: str) -> list[int]:
        return [at for at, own in enumerate(self.roles) if own in roles]

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def describe(self, column: int) -> str:
        return repr(self.names[column]) if self.names[column] else self.name(column)

    def width(self, column: int) -> int:
        return self.widths[column] if self.widths else 1

    @property
    def owners(self) -> list[int]:
        """The column of each raw feature."""
        dense = [at for at in self.positions("dense") for _ in range(self.width(at))]
        return dense + [at for at in self.positions("time") for _ in range(TIME_FEATURES)]

    @property
    def dense_names(self) -> tuple[str, ...]:
        """The column of each feature that `scaled` gives."""
        owners = self.owners
        return tuple(map(self.name, owners + [owners[at] for at in self.flagged]))

    @property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(map(self.name, self.positions("categorical")))

    def scaled(self, raw: Array) -> Array:
        """What a model gets."""
        mean, deviation, low, high, flagged = self._arrays
        values = (self._compressed(raw) - mean) / deviation
        if self.key_version < 3:
            return values
        missing = np.isnan(raw)
        values[missing] = 0
        np.minimum(np.maximum(values, low, out=values), high, out=values)
        return np.concatenate((values, missing[:, flagged]), axis=1) if len(flagged) else values

    def fitted(self, chunks: Iterable[Array]) -> "Encoding":
        """To these raw features. Chunks' moments are merged as by Chan, Golub and LeVeque."""
        owners, rows = self.owners, 0
        count = mean = squares = np.zeros(len(owners))
        least, most = np.full((2, len(owners)), np.nan)
        for values in map(self._compressed, chunks):
            more = np.count_nonzero(~np.isnan(values), axis=0)
            own_mean = np.nansum(values, axis=0) / np.maximum(more, 1)
            shift, share = own_mean - mean, more / np.maximum(count + more, 1)
            squares = squares + np.nansum((values - own_mean) ** 2, 0) + shift**2 * count * share
            mean, count, rows = mean + shift * share, count + more, rows + len(values)
            least, most = (
                np.fmin(least, np.fmin.reduce(values)),
                np.fmax(most, np.fmax.reduce(values)),
            )
        deviation = np.sqrt(squares / np.maximum(count, 1))
        deviation[(deviation <= 1e-9) | self._phases] = 1
        if self.key_version < 3:
            return replace(self, mean=mean.tolist(), deviation=deviation.tolist())
        # The days of one log must not pass for a trend.
        days = deviation[self._numbers :: TIME_FEATURES]
        np.maximum(days, _YEAR_DAYS, out=days)
        margin = np.where(self._phases | (count == 0), 0, _MARGIN)
        firsts = sorted(np.unique(owners, return_index=True)[1].tolist())  # of each column
        return replace(
            self,
            mean=mean.tolist(),
            deviation=deviation.tolist(),
            low=(np.nan_to_num((least - mean) / deviation) - margin).tolist(),
            high=(np.nan_to_num((most - mean) / deviation) + margin).tolist(),
            flagged=[at for at in firsts if 0 < count[at] < rows],
        )

    def continued(self, chunks: Iterable[Array]) -> "Encoding":
        """For training on more rows. Only the hours and weekdays that it knows become more."""
        if not self._phases.any():
            return self
        low, high = np.array(self.low), np.array(self.high)
        for raw in chunks:
            values = np.where(self._phases, raw - self.mean, np.nan)
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
        return replace(self, low=low.tolist(), high=high.tolist())

    def difference(self, other: "Encoding") -> str | None:
        """What keeps a model of this encoding from reading the other's rows, if anything does."""
        for (what, ours), theirs in zip(
            self._terms().items(), other._terms().values(), strict=True
        ):
            if ours != theirs:
                return what
        same = np.allclose([self.mean, self.deviation], [other.mean, other.deviation], 1e-6, 1e-9)
        return None if same else "the scaling of numbers"

    def _terms(self) -> dict[str, object]:
        slots = range(len(self.positions("categorical")))
        return {
            "the columns": [
                [(self.names[at].lower(), role == "dense" and self.width(at)) for at in own]
                for role in FEATURES
                for own in [self.positions(role)]
            ],
            "the classes": (self.label_kind, self.classes),
            "the version of the keys": self.key_version,
            "the split or shared columns": (
                self.separators or ["" for _ in slots],
                self.tables or list(slots),
            ),
            "the columns that may be missing": self.flagged,
        }

    def _compressed(self, raw: Array) -> Array:
        """sign(x)·log(1 + |x|) of all but times. Before version 3, a missing number was 0."""
        values = raw.astype(np.float64)
        numbers = values[:, : self._numbers]
        np.copysign(np.log1p(np.abs(numbers)), numbers, out=numbers)
        if self.key_version < 3:
            values[np.isnan(values)] = 0
        return values

    @cached_property
    def _numbers(self) -> int:
        """How many raw features come before the times'."""
        return sum(map(self.width, self.positions("dense")))

    @cached_property
    def _phases(self) -> Array:
        """Whether each raw feature is a sine or a cosine."""
        places = np.arange(len(self.owners)) - self._numbers
        return (places > 0) & (places % TIME_FEATURES > 0)

    @cached_property
    def _arrays(self) -> list[Array]:
        bounds = self.mean, self.deviation, self.low, self.high
        return [*map(np.array, bounds), np.array(self.flagged, np.int64)]
