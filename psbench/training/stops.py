"""Where a run pauses to report, to save or to shrink its tables."""

from collections.abc import Iterator, Mapping


def stops(
    start: int, total: int, global_batch: int, intervals: Mapping[str, int | None]
) -> Iterator[tuple[int, set[str]]]:
    """Each position to pause at, the last being `total`, and the names of the intervals that end.

    An interval ends with the update that reaches its next multiple. So a pause splits no update,
    and a resumed run pauses where an unbroken one does.
    """
    position = start
    while position < total:
        ends = {name: (position // size + 1) * size for name, size in intervals.items() if size}
        updates = -((position - min([total, *ends.values()])) // global_batch)
        position = min(position + updates * global_batch, total)
        yield position, {name for name, end in ends.items() if end <= position}
