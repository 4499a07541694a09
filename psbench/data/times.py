"""Columns of dates and times, and the features that a model gets of them."""

import math
import re
from datetime import UTC, datetime

import numpy as np

from psbench.data.cells import OTHER, Values
from psbench.data.fields import MISSING, is_number, number_of
from psbench_kernels import Array

_DAY_S = 86_400
_DATE = re.compile(r"[0-9]{4}([-/])[0-9]{2}\1[0-9]{2}")  # 01/02/2024 has two readings
_NAME = re.compile(r"time|date|epoch|unix|created|updated|(\b|_)(ts|dt)(\b|_)|_at\b")
_UNIX_S = 3e8, 4.2e9  # the years 1979 to 2103
_UNITS = 1e3, 1e6, 1e9  # in a second. No time in those years has two readings.


def seconds_of(text: str) -> float:
    """Since 1970, in UTC unless it names a zone. NaN if it is missing, and inf if it is no time."""
    if text.lower() in (*MISSING, "nat"):
        return math.nan
    if is_number(text):
        return float(_unix(np.array(number_of(text))))
    try:
        moment = datetime.fromisoformat(text.upper().replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        return math.inf
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def all_seconds(values: Values, decimal_mark: str) -> Array:
    """As `seconds_of` each."""
    numbers, forms = values.parsed(decimal_mark)
    seconds, others = _unix(numbers), np.flatnonzero(forms == OTHER)
    seconds[others] = values[others].map(seconds_of)
    return seconds


def looks_like_times(name: str, texts: list[str]) -> bool:
    """Dates show what they are. A number needs a name that says so, and a plausible size."""
    texts = [text for text in texts if text.lower() not in MISSING]
    may_be_unix = _NAME.search(name.lower()) is not None
    return bool(texts) and all(
        (_DATE.match(text) or (may_be_unix and is_number(text))) and seconds_of(text) < math.inf
        for text in texts
    )


def features(seconds: Array) -> Array:
    """The raw features of `[rows, columns]` times."""
    days = seconds / _DAY_S
    day, week = 2 * np.pi * days, 2 * np.pi / 7 * days
    parts = days, np.sin(day), np.cos(day), np.sin(week), np.cos(week)
    return np.stack(parts, axis=2).reshape(len(seconds), -1).astype(np.float32)


def _unix(numbers: Array) -> Array:
    seconds = np.full(numbers.shape, np.inf)
    for unit in (1, *_UNITS):
        fits = (_UNIX_S[0] * unit <= numbers) & (numbers <= _UNIX_S[1] * unit)
        np.divide(numbers, unit, out=seconds, where=fits)
    return seconds
