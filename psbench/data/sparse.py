"""Reading text that has a sample a line and a bag a slot: LIBSVM, libffm and Paddle's formats."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from psbench.data.cells import Cells, Values
from psbench.data.encoding import Encoding
from psbench.data.fields import LABEL_NAMES, class_finder
from psbench.data.lines import (
    FEATURES,
    LABEL,
    WEIGHT,
    BrokenLineError,
    Entries,
    Parser,
    counted,
    fields,
    multislot,
    pairs,
    weighted,
)
from psbench.data.reader import Decision, Reader, ahead
from psbench.data.source import Source, expand_names, natural_order
from psbench.data.tokens import Tokens, blocks_of, by_cell, tokens_of
from psbench.errors import InputError
from psbench_kernels import Array

FORMATS = ("libsvm", "libffm", "slot:id", "id:slot", "multislot")
_WEIGHTED = ("libsvm", "libffm")
_MOST_SLOTS = 10_000
_DENSE_TYPES, _ID_TYPES = ("float", "dense"), ("", "uint64", "id")
_FRACTION = re.compile(r"[-+]?([0-9]*\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e-[0-9]+)", re.IGNORECASE)


def open_sparse(
    source: Source, lines: list[str], format: str, trained: Encoding | None, labelled: bool
) -> Reader:
    """`lines` are the first of the sample file. Rows to score or predict have training's slots."""
    has_weights = format in _WEIGHTED and _has_weights(source, lines, format, trained, labelled)
    if format == "multislot":
        schema = dict.fromkeys(trained.names, True) if trained else _schema(source.options.slots)
        of_ids = {name for name, dense in schema.items() if not dense}
        present = _present(trained, lines) if trained else list(schema)
        parse: Parser = partial(multislot, present, of_ids)
    elif format == "libsvm":
        parse, schema = partial(weighted, False, has_weights), {LABEL: False, FEATURES: False}
    else:
        parse = partial(pairs, format)
        if format == "libffm":
            parse = partial(weighted, True, has_weights)
        schema = _find_slots(source, format, fields if format == "libffm" else parse)
    names = list(trained.names if trained else schema)
    # Slots that a flag names need not be those of training.
    flagged = source.options.weight, source.options.group
    more = [WEIGHT] * has_weights + [name for name in schema if name in flagged]
    names += [name for name in dict.fromkeys(more) if name not in names]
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
    if has_weights:
        reader.declared[names.index(WEIGHT)] = "weight", "follows the label"
    if not trained and not source.options.label:
        reader.declared |= _find_label(names, reader.head, by_values=format != "multislot")
    return reader


def _has_weights(
    source: Source, lines: list[str], format: str, trained: Encoding | None, labelled: bool
) -> bool:
    """Whether lines start with `label:weight`. In LIBSVM without labels, a feature looks alike."""
    firsts = [words[0] for line in lines if (words := line.partition("#")[0].split())]
    labels = {first.partition(":")[0] for first in firsts if first.count(":") == 1}
    if labelled or format == "libffm" or not (trained and labels):
        # Among bare labels, 2:1 is more likely a feature on a line that has lost its label.
        ones = [first.partition(":")[2] == "1" for first in firsts if first.count(":") == 1]
        return not all(ones) or len(ones) == len(firsts)
    are_classes = min(map(class_finder(trained.classes), labels)) >= 0 or not trained.classes
    if are_classes and "weight" in trained.roles:
        if len(labels) > 1 and trained.classes:
            return True
        raise InputError(
            f"{source.files[0]} starts with {firsts[0]!r}, which may be a feature, or a label "
            "with its weight. Start each line with a label alone, such as 0."
        )
    return False


@dataclass(kw_only=True)
class _Sparse(Reader):
    parse: Parser

    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        column_of, width = {name: at for at, name in enumerate(self.names)}, len(self.names)
        for tokens in blocks_of(path, most_rows, self.format in _WEIGHTED, width):
            entries = _parsed(self.format, self.parse, path, tokens)
            columns = np.array([column_of.get(name, -1) for name in entries.names])[entries.slots]
            kept = np.s_[:] if columns.min(initial=0) >= 0 else columns >= 0
            cells = (entries.rows * width + columns)[kept]
            data, offsets, order = by_cell(entries.values[kept], cells, len(tokens) * width)
            yield Cells(
                path=path,
                lines=tokens.lines,
                width=width,
                data=data,
                offsets=offsets,
                share_read=tokens.share_read,
                weights=None if entries.weights is None else entries.weights[kept][order],
            )


def _parsed(format: str, parse: Parser, path: Path, tokens: Tokens) -> Entries:
    try:
        return parse(tokens)
    except BrokenLineError as error:
        raise InputError(
            f"{path}, line {error.line}: {error}. Correct or remove the line, or give "
            f"--format if the file is not {format}."
        ) from error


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
    _, counts, flawed = counted(tokens_of("".join(lines), 1, comments=False))
    if (counts == len(names) - 1).all() and not flawed.any():
        return names[:label] + names[label + 1 :]
    return names


def _find_slots(source: Source, format: str, parse: Parser) -> dict[str, bool]:
    """Every slot that some row has, and whether it is dense."""
    dense = {LABEL: False} if format in _WEIGHTED else {}
    rows_left = source.options.max_rows or sys.maxsize
    for number, path in enumerate(source.files):
        if not rows_left:
            break
        for tokens in ahead(blocks_of(path, rows_left, format in _WEIGHTED)):
            entries = _parsed(format, parse, path, tokens)
            for name in entries.names:
                dense.setdefault(name, name.lower().startswith("dense"))
            unsure = ~np.array([dense[name] for name in entries.names], bool)[entries.slots]
            if unsure.any() and (unsure := unsure & _may_be_fractions(entries.values)).any():
                values, slots = entries.values[unsure], entries.slots[unsure]
                fractions = values.map(_is_fraction)
                dense |= {entries.names[slot]: True for slot in np.unique(slots[fractions])}
            if len(dense) > _MOST_SLOTS:
                raise InputError(
                    f"{path} has over {_MOST_SLOTS:,} slots when read as {format}. If its ids and "
                    "slots are the other way round, name its format with --format."
                )
            rows_left -= len(tokens)
            share = (number + tokens.share_read) / len(source.files)
            source.progress("finding the slots", share)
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


def _may_be_fractions(values: Values) -> Array:
    """Whether each holds a point or a minus sign. It spares Python the words and hex ids."""
    marks = np.flatnonzero((values.text == ord(".")) | (values.text == ord("-")))
    return marks.searchsorted(values.starts) < marks.searchsorted(values.ends)


def _is_fraction(text: str) -> bool:
    return _FRACTION.fullmatch(text) is not None
