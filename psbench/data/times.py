"""Columns of dates and times, and the features that a model gets of them."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import lru_cache, partial
from itertools import islice

import numpy as np

from psbench.data.cells import OTHER, Values
from psbench.data.fields import MISSING, is_number, number_of
from psbench_kernels import Array

_DAY_S = 86_400
# 01/02/03 can be read in each of these orders. A file's other dates show which is meant.
ORDERS = "dmy", "mdy", "ymd"
_FORMATS = {
    ORDERS: ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"],
    ("dmy",): ["%d %m %Y", "%d %m %y"],
    ("mdy",): ["%m %d %Y", "%m %d %y"],
    ("ymd",): ["%y %m %d"],
}
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-|[0-9]{8}T")
# A version such as 16.1.2 is none of these.
_DAY = (
    r"\d{4}[-/.]\d+[-/.]\d+|\d+[-/.]\d+[-/.]\d{4}|\d+/\d+/\d\d|\d\d[-.]\d\d[-.]\d\d"
    r"|\d+\.?[- ][A-Z]+\.?[- ]\d+|[A-Z]+\.? \d+,? \d+"
)
_SPELLED = re.compile(
    rf"((MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?(?P<day>{_DAY})"
    r"([T, ]+(?P<hour>\d\d?)(?P<rest>:[\d:.]+)\s?(?P<half>[AP]M)? ?(?P<zone>Z|[-+][\d:]+)?)?"
)
_NAME = re.compile(r"time|date|epoch|unix|created|updated|(\b|_)(ts|dt)(\b|_)|_at\b")
_UNIX_S = 3e8, 4.2e9  # the years 1979 to 2103
_UNITS = 1e3, 1e6, 1e9  # in a second. No time in those years has two readings.


def seconds_of(text: str, orders: Sequence[str]) -> float:
    """Since 1970, in UTC unless it names a zone.

    NaN if it is missing. Inf if it is no time, or if the `orders` leave more than one reading.
    """
    if text.lower() in (*MISSING, "nat"):
        return math.nan
    if is_number(text):
        return float(_unix(np.array(number_of(text))))
    moments = {moment for order, moment in _readings(text).items() if order in orders}
    if len(moments) != 1:
        return math.inf
    moment = moments.pop()
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def all_seconds(values: Values, decimal_mark: str, orders: Sequence[str]) -> Array:
    """As `seconds_of` each."""
    numbers, forms = values.parsed(decimal_mark)
    seconds, others = _unix(numbers), np.flatnonzero(forms == OTHER)
    seconds[others] = values[others].map(partial(seconds_of, orders=orders))
    return seconds


def looks_like_dates(texts: list[str]) -> bool:
    """Nine in ten suffice, so that a broken date is reported, and does not make them all ids."""
    texts = [text for text in texts if text.lower() not in MISSING]
    others = (text for text in texts if not _readings(text))
    return bool(texts) and next(islice(others, len(texts) // 10, None), None) is None


def looks_like_unix_times(name: str, texts: list[str]) -> bool:
    """A number needs a name that says so, and a plausible size."""
    seconds = (seconds_of(text, ORDERS) for text in texts if text.lower() not in MISSING)
    return bool(_NAME.search(name.lower())) and max(seconds, default=math.inf) < math.inf


def depends_on_order(text: str) -> bool:
    readings = _readings(text)
    return len({readings.get(order) for order in ORDERS}) > 1


def narrowed(orders: Sequence[str], texts: Iterable[str]) -> list[str]:
    """Those in which all these dates exist. One that fits none is refused when it is converted."""
    for readings in map(_readings, texts):
        orders = [order for order in orders if order in readings] or orders
    return list(orders)


def problem_with(text: str, orders: Sequence[str]) -> str:
    """Why `seconds_of` cannot read it, if it is a date."""
    readings = _readings(text)
    days = sorted({str(readings[order].date()) for order in orders if order in readings})
    if days:
        return f", which may be {' or '.join(days)}"
    return ", whose day and month are not in the other dates' order" if readings else ""


def _readings(text: str) -> dict[str, datetime]:
    """By order."""
    text = text.upper().removesuffix(" UTC").removesuffix(" GMT")
    with suppress(ValueError):
        if _ISO.match(text):
            return dict.fromkeys(ORDERS, datetime.fromisoformat(text))
    if not (parts := _SPELLED.fullmatch(text)):
        return {}
    hour, half = int(parts["hour"] or 0), parts["half"]
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half == "PM")
    try:
        clock = time.fromisoformat(f"{hour:02}{parts['rest'] or ''}{parts['zone'] or ''}")
    except ValueError:
        return {}
    return {order: datetime.combine(day, clock) for order, day in _days(parts["day"]).items()}


@lru_cache(2**14)
def _days(text: str) -> dict[str, date]:
    days, spaced = dict[str, date](), " ".join(re.findall(r"\w+", text))
    for orders, formats in _FORMATS.items():
        for format in formats:
            with suppress(ValueError):
                days |= dict.fromkeys(orders, datetime.strptime(spaced, format).date())
    return days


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
