"""Reading text that has a sample a line and a bag a slot: LIBSVM, libffm and Paddle's formats."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from psbench.data.cells import CELLS_PER_BLOCK, Cells, zero_byte
from psbench.data.dataset import Encoding
from psbench.data.fields import LABEL_NAMES, number_pattern
from psbench.data.reader import Decision, Reader
from psbench.data.source import Source, expand_names, natural_order, open_text, share_read
from psbench.errors import InputError

Entry = tuple[str, str, float]  # a slot's name, a value's text, and its weight
Parser = Callable[[str], list[Entry]]  # of one line; it raises ValueError for a broken one

FORMATS = ("libsvm", "libffm", "slot:id", "id:slot", "multislot")
_WEIGHTED = ("libsvm", "libffm")
_LABEL, _FEATURES = "label", "features"
_MOST_SLOTS, _LARGEST_WEIGHT = 10_000, 3.4e38
_DENSE_TYPES, _ID_TYPES = ("float", "dense"), ("", "uint64", "id")
_REAL = re.compile(number_pattern("."), re.IGNORECASE)
_INDEX_VALUE = re.compile(rf"([0-9]+):({_REAL.pattern})", re.IGNORECASE)
_FIELD_INDEX_VALUE = re.compile(rf"([0-9]+):{_INDEX_VALUE.pattern}", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?([0-9]*\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e-[0-9]+)", re.IGNORECASE)


def open_sparse(source: Source, lines: list[str], format: str, trained: Encoding | None) -> Reader:
    """`lines` are the first of the first file. Rows to score or predict have training's slots."""
    if format == "multislot":
        schema = dict.fromkeys(trained.names, True) if trained else _schema(source.options.slots)
        of_ids = {name for name, dense in schema.items() if not dense}
        present = _present(trained, lines) if trained else list(schema)
        parse: Parser = partial(_multislot, present, of_ids)
    elif format == "libsvm":
        parse, schema = _libsvm, {_LABEL: False, _FEATURES: False}
    else:
        parse = _libffm if format == "libffm" else partial(_pairs, format)
        schema = _find_slots(source, format, parse)
    names = trained.names if trained else list(schema)
    reader = _Sparse(source=source, format=format, names=names, parse=parse)
    if unknown := [name for name in schema if name not in names]:
        if len(unknown) >= len(set(schema) - set(LABEL_NAMES)):
            raise InputError(
                f"{source.files[0]} has none of the slots that were trained on, such as "
                f"{names[-1]!r}. Give rows in the training file's format, {format}."
            )
        left_out = ", ".join(unknown[:20])
        reader.notes.append(f"slots that training did not have are left out: {left_out}")

    reader.declared = {
        at: ("dense", "a slot of numbers") if schema.get(name) else ("categorical", "a slot of ids")
        for at, name in enumerate(names)
    }
    if not trained and not source.options.label:
        reader.declared |= _find_label(names, reader.head, by_values=format != "multislot")
    return reader


@dataclass(kw_only=True)
class _Sparse(Reader):
    parse: Parser

    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        column_of, width = {name: at for at, name in enumerate(self.names)}, len(self.names)
        for rows, share in _parsed(self.format, self.parse, path, most_rows, width):
            cells, texts, weights = [], [], []
            for row, entries in enumerate(rows.values()):
                for name, text, weight in entries:
                    if name in column_of:
                        cells.append(row * width + column_of[name])
                        texts.append(text)
                        weights.append(weight)
            order = np.argsort(cells, kind="stable")
            yield Cells(
                path=path,
                lines=np.array(list(rows)),
                width=width,
                data="\0".join([*np.array(texts, object)[order], ""]).encode(),
                offsets=np.searchsorted(np.sort(cells), np.arange(len(rows) * width + 1)),
                share_read=share,
                weights=np.array(weights, np.float32)[order] if self.format in _WEIGHTED else None,
            )


def _parsed(
    format: str, parse: Parser, path: Path, most_rows: int, width: int = 1
) -> Iterator[tuple[dict[int, list[Entry]], float]]:
    """Blocks of rows by their lines, each with the share of the file that has been read."""
    rows: dict[int, list[Entry]] = {}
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
                rows[line] = parse(text)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {line}: {error}. Correct or remove the line, or give --format "
                    f"if the file is not {format}."
                ) from error
            most_rows, size = most_rows - 1, size + max(width, len(rows[line]))
            if size >= CELLS_PER_BLOCK:
                yield rows, share_read(file)
                rows, size = {}, 0
    if rows:
        yield rows, 1.0


def _schema(text: str | None) -> dict[str, bool]:
    """The names in --slots, and whether each is dense."""
    schema = {}
    for entry in expand_names(text or ""):
        name, _, kind = map(str.strip, entry.partition(":"))
        known_type = kind.lower() in _DENSE_TYPES + _ID_TYPES
        if not name or ".." in name or name in schema or not known_type:
            raise InputError(
                f"--slots has {entry!r}, but must name each slot once, in the file's order, with "
                ":float after a dense one. For example: label,dense:float,C1..C26"
            )
        schema[name] = kind.lower() in _DENSE_TYPES
    if not schema:
        raise InputError(
            "MultiSlot text does not hold its schema. Name its slots in order, as in "
            "--slots label,dense:float,C1..C26"
        )
    return schema


def _present(trained: Encoding, lines: list[str]) -> list[str]:
    """The slots on each MultiSlot line. Rows to predict may all lack the label."""
    names, [label] = trained.names, trained.positions("label")
    with suppress(ValueError):  # The pass over the rows reports it, with its line.
        if all(len(_counted_values(line)) == len(names) - 1 for line in lines if line.strip()):
            return names[:label] + names[label + 1 :]
    return names


def _find_slots(source: Source, format: str, parse: Parser) -> dict[str, bool]:
    """Every slot that some row has, and whether it is dense."""
    dense = {_LABEL: False} if format in _WEIGHTED else {}
    rows_left = source.options.max_rows or sys.maxsize
    for number, path in enumerate(source.files):
        for rows, share in _parsed(format, parse, path, rows_left):
            for entries in rows.values():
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
    lowered = [name.lower() for name in names]
    for wanted in LABEL_NAMES:  # in order: PaddleRec has an item `target` beside its `label`
        if wanted in lowered:
            return {lowered.index(wanted): ("label", "by its name")}
    binary = [at for at, values in enumerate(head) if set(values) == {"0", "1"}]
    if by_values and len(binary) == 1:
        return {binary[0]: ("label", "the only slot of 0 and 1")}
    return {}


def _libsvm(line: str) -> list[Entry]:
    entries, tokens = _labelled(line)
    for token in tokens:
        if match := _INDEX_VALUE.fullmatch(token):
            entries.append((_FEATURES, _index(match[1]), _weight(match[2])))
        elif not token.startswith("qid:"):
            raise ValueError(f"{token[:50]!r} is not index:value, with a finite value")
    return entries


def _libffm(line: str) -> list[Entry]:
    entries, tokens = _labelled(line)
    for token in tokens:
        if not (match := _FIELD_INDEX_VALUE.fullmatch(token)):
            raise ValueError(f"{token[:50]!r} is not field:index:value, with a finite value")
        entries.append((_index(match[1]), _index(match[2]), _weight(match[3])))
    return entries


def _pairs(form: str, line: str) -> list[Entry]:
    """`form` is slot:id or id:slot."""
    entries, slot_side = list[Entry](), form.split(":").index("slot")
    for token in line.split():
        if len(pair := token.split(":")) != 2 or not pair[slot_side]:
            raise ValueError(f"{token[:50]!r} is not {form}")
        entries.append((pair[slot_side], pair[1 - slot_side], 1))
    return entries


def _multislot(names: list[str], of_ids: set[str], line: str) -> list[Entry]:
    slots = _counted_values(line)
    if len(slots) != len(names):
        raise ValueError(f"it holds {len(slots)} slots, but the schema has {len(names)}")
    entries: list[Entry] = []
    for name, texts in zip(names, slots, strict=True):
        if name in of_ids and "." in "".join(texts):
            raise ValueError(f"{name!r} holds a fraction, but --slots lacks {name}:float")
        entries += [(name, text, 1) for text in texts]
    return entries


def _counted_values(line: str) -> list[list[str]]:
    """MultiSlot's slots: each is a count, and then that many values."""
    tokens, slots, at = line.split(), list[list[str]](), 0
    while at < len(tokens):
        count = tokens[at]
        if not count.isdecimal() or at + int(count) >= len(tokens):
            raise ValueError(
                f"slot {len(slots) + 1} starts with {count[:50]!r}, which is not the count of "
                "the values after it"
            )
        slots.append(tokens[at + 1 : at + 1 + int(count)])
        at += 1 + int(count)
    return slots


def _labelled(line: str) -> tuple[list[Entry], list[str]]:
    """The label, if the line has one, and the tokens between it and any comment."""
    tokens = line.partition("#")[0].split()
    if ":" in tokens[0]:
        return [], tokens
    if not _REAL.fullmatch(tokens[0]):
        raise ValueError(f"the label is {tokens[0][:50]!r}, which is not one number")
    return [(_LABEL, tokens[0], 1)], tokens[1:]


def _index(digits: str) -> str:
    digits = digits.lstrip("0") or "0"
    if len(digits) >= 20 and (len(digits) > 20 or int(digits) >> 64):
        raise ValueError(f"the index {digits[:50]} does not fit in 64 bits")
    return digits


def _weight(text: str) -> float:
    if abs(weight := float(text)) > _LARGEST_WEIGHT:
        raise ValueError(f"the value {text[:50]} is too large for a 32-bit float")
    return weight
