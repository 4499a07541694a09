"""Reading text that has a sample a line and a bag a slot: LIBSVM, libffm and Paddle's formats."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from psbench.data import grammars
from psbench.data.cells import Cells, zero_byte
from psbench.data.encoding import Encoding
from psbench.data.fields import LABEL_NAMES
from psbench.data.grammars import FEATURES, LABEL, Entry, Grammar
from psbench.data.layout import HEAD_ROWS, Decision, Layout
from psbench.data.source import Source, natural_order, open_text, share_read
from psbench.errors import InputError

_GRAMMARS: dict[str, Grammar] = {
    "libsvm": grammars.libsvm,
    "libffm": grammars.libffm,
    "slot:id": grammars.slot_id,
    "id:slot": grammars.id_slot,
}
FORMATS = (*_GRAMMARS, "multislot")
_WEIGHTED = ("libsvm", "libffm")
_VALUES_PER_BLOCK = 1 << 17
_MOST_SLOTS = 10_000
_FRACTION = re.compile(r"[-+]?([0-9]*\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e-[0-9]+)", re.IGNORECASE)

Rows = list[tuple[int, list[Entry]]]  # each with its line


def read_layout(source: Source, lines: list[str], format: str, like: Encoding | None) -> Layout:
    """`lines` are the first of the first file. With `like`, the slots are those of training."""
    notes: list[str] = []
    if format == "multislot":
        schema = dict.fromkeys(like.names, True) if like else _schema(source)
        of_ids = {name for name, dense in schema.items() if not dense}
        grammar: Grammar = partial(grammars.multislot, _present(list(schema), lines, like), of_ids)
    else:
        grammar = _GRAMMARS[format]
        schema = {LABEL: False, FEATURES: False} if format == "libsvm" else {}
        schema = schema or _find_slots(source, format, grammar)
    names = like.names if like else list(schema)
    if unknown := [name for name in schema if name not in names]:
        if len(unknown) >= len(set(schema) - set(LABEL_NAMES)):
            raise InputError(
                f"{source.files[0]} has none of the slots that were trained on, such as "
                f"{names[-1]!r}. Give rows in the training file's format, {format}."
            )
        notes.append(f"slots that training did not have are left out: {', '.join(unknown[:20])}")

    read_file = partial(_read, format, grammar, names)
    head_rows = min(HEAD_ROWS, source.options.max_rows or HEAD_ROWS)
    if (first := next(read_file(source.files[0], head_rows), None)) is None:
        raise InputError(f"{source.files[0]} has no rows.")
    head = first.head(HEAD_ROWS)
    declared: dict[int, Decision] = {
        at: ("dense", "a slot of numbers") if schema.get(name) else ("categorical", "a slot of ids")
        for at, name in enumerate(names)
    }
    if not like and not source.options.label:
        declared |= _find_label(names, head, by_values=format != "multislot")
    return Layout(
        source=source,
        format=format,
        names=names,
        head=head,
        read_file=read_file,
        declared=declared,
        notes=notes,
    )


def _schema(source: Source) -> dict[str, bool]:
    if not (schema := grammars.read_schema(source.options.slots or "")):
        raise InputError(
            "MultiSlot text does not hold its schema. Name its slots in order, as in "
            "--slots label,dense:float,C1..C26"
        )
    return schema


def _present(names: list[str], lines: list[str], like: Encoding | None) -> list[str]:
    """The slots on each MultiSlot line. Rows to predict may all lack the label."""
    filled = [line for line in lines if line.strip()]
    try:
        if like and all(len(grammars.counted_values(line)) == len(names) - 1 for line in filled):
            return [name for name, role in zip(names, like.roles, strict=True) if role != "label"]
    except ValueError:
        pass  # The pass over the rows reports it, with its line.
    return names


def _find_slots(source: Source, format: str, grammar: Grammar) -> dict[str, bool]:
    """Every slot that some row has, and whether it is dense."""
    dense = {LABEL: False} if format in _WEIGHTED else {}
    rows_left = source.options.max_rows or sys.maxsize
    for number, path in enumerate(source.files):
        for rows, share in _parsed(format, grammar, path, rows_left):
            for _, entries in rows:
                for name, text, _ in entries:
                    if name not in dense:
                        dense[name] = name.lower().startswith("dense")
                    if not text.isdigit() and _FRACTION.fullmatch(text):
                        dense[name] = True
            if len(dense) > _MOST_SLOTS:
                raise InputError(
                    f"{path} has over {_MOST_SLOTS:,} slots when read as {format}. If its ids and "
                    "slots are the other way round, name its format with --format."
                )
            rows_left -= len(rows)
            source.progress("finding the slots", (number + share) / len(source.files))
    # Sorted, so that a slot's number does not depend on the order of the rows.
    return {name: dense[name] for name in sorted(dense, key=natural_order)}


def _find_label(names: list[str], head: list[list[str]], by_values: bool) -> dict[int, Decision]:
    for wanted in LABEL_NAMES:  # in order: PaddleRec has an item `target` beside its `label`
        for at, name in enumerate(names):
            if name.lower() == wanted:
                return {at: ("label", "by its name")}
    binary = [at for at, values in enumerate(head) if set(values) == {"0", "1"}]
    if by_values and len(binary) == 1:
        return {binary[0]: ("label", "the only slot of 0 and 1")}
    return {}


def _read(
    format: str, grammar: Grammar, names: list[str], path: Path, most_rows: int
) -> Iterator[Cells]:
    column_of, width = {name: at for at, name in enumerate(names)}, len(names)
    for rows, share in _parsed(format, grammar, path, most_rows, width):
        owners, texts, weights = [], [], []
        for row, (_, entries) in enumerate(rows):
            for name, text, weight in entries:
                if name in column_of:
                    owners.append(row * width + column_of[name])
                    texts.append(text)
                    weights.append(weight)
        yield Cells.of(
            path,
            np.array([line for line, _ in rows]),
            width,
            data="\0".join([*texts, ""]).encode(),
            owners=np.array(owners, np.int64),
            share_read=share,
            weights=np.array(weights, np.float32) if format in _WEIGHTED else None,
        )


def _parsed(
    format: str, grammar: Grammar, path: Path, most_rows: int, width: int = 1
) -> Iterator[tuple[Rows, float]]:
    """Blocks of rows, each with the share of the file that has been read."""
    rows: Rows = []
    size = 0
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            if not most_rows:
                break
            if text.lstrip()[:1] in ("", "#"):
                continue
            if "\0" in text:
                raise zero_byte(f"{path}, line {line}")
            try:
                rows.append((line, grammar(text)))
            except ValueError as error:
                raise InputError(
                    f"{path}, line {line}: {error}. Correct or remove the line, or give --format "
                    f"if the file is not {format}."
                ) from error
            most_rows, size = most_rows - 1, size + max(width, len(rows[-1][1]))
            if size >= _VALUES_PER_BLOCK:
                yield rows, share_read(file)
                rows, size = [], 0
    if rows:
        yield rows, 1.0
