"""A user's labelled rows: recognised, checked as a whole, converted once, and then in the cache.

A source's content decides its format, not its name.
"""

import json
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

from psbench.config import choose
from psbench.data import sparse
from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.columns import (
    EMPTY,
    ROW_ID,
    Column,
    Profile,
    given_roles,
    given_separators,
    given_tables,
    group_column,
    hints_at_lists,
    known_roles,
    weight_column,
)
from psbench.data.dataset import StoredRows, write_rows
from psbench.data.delimited import open_delimited
from psbench.data.encoding import FEATURES, Encoding
from psbench.data.fields import LABEL_NAMES, class_finder, is_number
from psbench.data.ids import Ids
from psbench.data.labels import choose_classes, find_label, label_kind, notes_on_spellings
from psbench.data.matching import Places, open_unlabelled, places_in, require_columns
from psbench.data.objectives import Binary, Number
from psbench.data.order import notes_on_leaks
from psbench.data.reader import Decision, DenseError, Inputs, Reader, ahead
from psbench.data.source import Source, TestOptions
from psbench.data.text import first_bytes, first_lines, sample_of
from psbench.errors import InputError

_TRUTHS = {"true", "false", "True", "False", "TRUE", "FALSE"}
FORMATS = ("criteo", "csv", "tsv", "parquet", *sparse.FORMATS)

RESPELLED = "ids such as 17.0 are read as 17"

_UNREADABLE = {
    "a zip archive or a spreadsheet": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s:.{257})ustar[\0 ]",
    "compressed with LZ4, Snappy or 7-Zip": rb'\x04"M\x18|\xff\x06\0\0sNaPpY|7z\xbc\xaf',
    "an Arrow, Avro or ORC file": rb"ARROW1\0|Obj\x01|ORC[\0-\x08\n\x11]",
    "a NumPy, HDF5 or SQLite file": rb"\x93NUMPY|\x89HDF|SQLite format 3\0",
    "JSON": rb'[\[\s]*\{\s*"',
}
# These would pass for tables. After a label and a tag, Vowpal Wabbit has a namespace that clings to
# its bar, or a feature with a value, or one bar and many features.
_UNREADABLE_LINES = {
    "Vowpal Wabbit's text": r"(?=([-+.,:\d]+ +){0,3}[^\s|,;]* *\|)"
    r"((.* )?\|[^\s|]+ +[^\s|]|.* [^\s|\d]\S*:-?[.\d]+\s|[^|]*\| \S+ +[^\s|][^|]*$)",
    "fastText's text": r"__label__[^\s,;|]+ ",
}
_TELLING = 4096  # characters of a line
_BARE_LABEL = re.compile(r"[-+.\d]+")
_PAIR = re.compile(r'[^:,;|"]+(:[^:;|"]+)?:[^:;|"]*')


@dataclass(frozen=True)
class Table:
    """What a source's rows turned out to be."""

    encoding: Encoding  # without a scaling, which depends on which rows are trained on
    columns: list[Column]
    notes: list[str]


def inputs_of(reader: Reader, encoding: Encoding, places: Places, labelled: bool = True) -> Inputs:
    dense, times, slots = ([places[at] for at in encoding.positions(role)] for role in FEATURES)
    widths = map(encoding.width, encoding.positions("dense"))
    numbers = dict(zip(dense, widths, strict=True))
    inputs = Inputs(numbers, slots, Ids.of(encoding), times, encoding.date_orders)
    if not labelled:
        return inputs
    label, weight = places[encoding.positions("label")[0]], weight_column(reader)
    if weight in (*dense, *times, *slots, label):
        raise InputError(
            f"--weight names {reader.describe(weight)}, which the model takes as a feature or as "
            "its label. Name another column, or train afresh."
        )
    if (group := group_column(reader)) is not None and encoding.label_kind != Binary.kind:
        raise InputError("--group scores by AUC, which needs a binary label. Drop it.")
    return replace(inputs, weight=weight, group=group, label=label, classes=encoding.classes)


@contextmanager
def converted(
    source: Source, cache_dir: str | None, trained: Encoding | None = None
) -> Iterator[tuple[Table, StoredRows]]:
    """The rows are in file order; dense values are raw, and NaN where missing.

    They are read as a `trained` model's were, if one is given.
    """
    if trained:
        trained = replace(trained, low=[], high=[], closed=[])  # they change nothing here

    def write(folder: Path) -> None:
        def store(batches: Iterator[Batch]) -> None:
            shutil.rmtree(folder / "rows", ignore_errors=True)
            write_rows(folder / "rows", ahead(batches), lasting=True)

        table = read_table(source, store, trained)
        table.notes.extend(notes_on_leaks(StoredRows(folder / "rows"), table.encoding))
        (folder / "facts.json").write_text(json.dumps(asdict(table)))

    kind = "test" if isinstance(source.options, TestOptions) else "rows"
    with cached(cache_dir, kind, [source], trained and asdict(trained), write) as folder:
        facts = json.loads((folder / "facts.json").read_text())
        facts["encoding"] = Encoding(**facts["encoding"])
        facts["columns"] = [Column(**column) for column in facts["columns"]]
        yield Table(**facts), StoredRows(folder / "rows")


def read_table(
    source: Source, store: Callable[[Iterator[Batch]], None], trained: Encoding | None
) -> Table:
    """Decide what the columns are, or check them against training's, and store the rows.

    Every row has a say, but reading is slow. So the rows are stored as the first block suggests,
    and only if the whole source decides otherwise are they read again and stored in their place.
    """
    if trained:
        return Table(trained, [], read_as_trained(source, store, trained, labelled=True))
    reader = open_reader(source, None)
    given, everything = given_roles(reader), range(len(reader.names))
    label, places = find_label(reader, given), dict(enumerate(everything))
    kind, fixed = label_kind(reader, label), known_roles(reader) | given
    maybe_dense = [at for at in everything if at not in fixed or fixed[at][0] == "dense"]
    profile = Profile(reader, label, maybe_dense + [label] * (kind == Number.kind))
    if source.options.version > 2:
        unknown = [at for at in everything if at not in fixed or _is_text(fixed[at])]
        profile.look_for_times(unknown, [at for at in given if given[at][0] == "time"])

    blocks = profile.counted_blocks()
    first, guess = next(blocks), None
    with suppress(InputError):  # The first block may hold only one class, for example.
        guess = inputs_of(reader, _decide(profile, label, kind, given).encoding, places)
    source.progress("checking", 1)
    try:
        if guess:
            store(reader.batch(cells, guess) for cells in chain([first], blocks))
    except DenseError:
        guess = None
    for _ in blocks:
        pass  # The profile needs any that were not stored.

    table = _decide(profile, label, kind, given)
    if profile.totals:
        profile.totals.refuse()
    if (inputs := inputs_of(reader, table.encoding, places)) != guess:
        store(reader.batch(cells, inputs) for cells in reader.blocks("converting again"))
    if reader.has_respelled:
        table.notes.append(f"{RESPELLED}. A model that has them apart needs key version 1")
    return table


def read_as_trained(
    source: Source, store: Callable[[Iterator[Batch]], None], trained: Encoding, labelled: bool
) -> list[str]:
    """Nothing is decided anew, so one pass does. Returns the notes."""
    format, lines = recognise(source, trained)
    if format is None and not labelled:
        reader, places = open_unlabelled(source, lines, trained)
    else:
        reader = open_reader(source, trained, labelled)
        places = places_in(reader, trained)
    require_columns(reader, places, trained, *FEATURES, *["label"] * labelled)
    options = source.options
    if (
        options.weight
        and isinstance(options, TestOptions)
        and not reader.columns_called(options.weight)
    ):
        reader.notes.append(f"there is no column {options.weight!r}, so all rows count alike")
        reader.source = source._replace(options=replace(options, weight=None))
    inputs = inputs_of(reader, trained, places, labelled)
    numbers = list(inputs.dense)
    if inputs.label is not None and trained.label_kind == Number.kind:
        numbers.append(inputs.label)
    profile = Profile(reader, inputs.label, numbers)

    def batches() -> Iterator[Batch]:
        for cells in profile.counted_blocks():
            for at in numbers:
                profile.require_numbers(at, given=True)
            yield reader.batch(cells, inputs)

    store(batches())
    notes = reader.notes + profile.notes
    for at in numbers:
        profile.check_points(at, True, notes)
    if inputs.label is not None:
        choose_classes(reader, inputs.label, trained.label_kind, profile.labels, trained.classes)
        used = {*places.values(), inputs.weight, inputs.group}
        if new := [reader.describe(at) for at in range(len(reader.names)) if at not in used]:
            notes.append(f"what the first training lacked is left out: {', '.join(new[:20])}")
    if profile.totals:
        profile.totals.refuse()
    return notes


def _is_text(decision: Decision) -> bool:
    return decision == ("categorical", "stored as text")


def _decide(profile: Profile, label: int, kind: str, given: dict[int, Decision]) -> Table:
    reader, everything = profile.reader, range(len(profile.reader.names))
    classes = choose_classes(reader, label, kind, profile.labels, None)
    roles, notes = known_roles(reader) | given, reader.notes + notes_on_spellings(classes)
    if kind == Number.kind:
        profile.require_numbers(label, given=True)
        profile.check_points(label, True, notes)
    for at in everything:
        by_type = reader.format == "parquet" and roles.get(at) == reader.declared.get(at)
        if at not in roles:
            roles[at] = profile.decide_role(at, notes)
        elif by_type and profile.is_row_id(at):
            roles[at] = ROW_ID
        elif profile.holds_times(at):
            roles[at] = "time", "holds times"
        if roles[at][0] == "dense":
            profile.require_numbers(at, at in given)
            if at not in given:
                profile.check_points(at, False, notes)
    _require_a_feature(reader, roles)
    empty = [at for at in everything if roles[at] == EMPTY and reader.names[at]]
    notes += [f"{reader.describe(at)} is empty, so this model will never read it" for at in empty]

    slots = [at for at in everything if roles[at][0] == "categorical"]
    split, shared, widths = given_separators(reader), given_tables(reader), profile.widths.tolist()
    notes += hints_at_lists(reader, [at for at in slots if at not in split])
    place_of = class_finder(classes)
    spellings = {place_of(text): text for text in sorted(profile.labels, reverse=True)}
    encoding = Encoding(
        names=reader.names,
        roles=[roles[at][0] for at in everything],
        header=reader.header,
        separator=reader.separator,
        decimal_mark=reader.decimal_mark,
        date_orders=profile.date_orders,
        classes=classes,
        key_version=reader.source.options.version,
        format=reader.format,
        widths=widths,
        label_kind=kind,
        spellings=[spellings.get(at, name) for at, name in enumerate(classes)],
        separators=[split.get(at, "") for at in slots],
        truths=[min(_TRUTHS.intersection(reader.head[at]), default="") for at in slots],
        tables=[slots.index(shared.get(at, at)) for at in slots],
    )
    examples = [next(filter(None, texts), "") for texts in reader.head]
    columns = [Column(reader.names[at], *roles[at], examples[at], widths[at]) for at in everything]
    return Table(encoding, columns, notes + profile.notes)


def _require_a_feature(reader: Reader, roles: dict[int, Decision]) -> None:
    if any(role in FEATURES for role, _ in roles.values()):
        return
    counters = [at for at, (_, reason) in roles.items() if reason == "numbers the rows"]
    if not counters:
        raise InputError(f"{reader.path} has a label but no features. Add a column of them.")
    roles[counters[-1]] = "dense", "counts up, but is the only feature"


def open_reader(source: Source, trained: Encoding | None, labelled: bool = True) -> Reader:
    """`trained` describes the training rows, if these are rows to score or to predict."""
    format, lines = recognise(source, trained)
    if format == "parquet":
        from psbench.data.parquet import open_parquet  # imports DuckDB

        return open_parquet(source, trained.names if trained else None)
    if format and format in sparse.FORMATS:
        return sparse.open_sparse(source, lines, format, trained, labelled)
    return open_delimited(source, lines, format, trained)


def recognise(source: Source, trained: Encoding | None) -> tuple[str | None, list[str]]:
    """The format, or None for delimited text of some kind, and the first lines of any text."""
    path, options = sample_of(source.files), source.options
    format = options.format and choose("format", options.format, FORMATS)
    if options.slots and format not in (None, "multislot"):
        raise InputError(f"--slots describes MultiSlot text, not {format}. Drop one of the two.")
    format = "multislot" if options.slots else format
    if trained and trained.format in sparse.FORMATS:
        format = trained.format

    magic = first_bytes(path)[:512]
    if magic.startswith(b"PAR1") or format == "parquet":
        if format not in (None, "parquet"):
            raise InputError(f"{path} is a Parquet file, but {format} is expected.")
        return "parquet", []
    for name, pattern in _UNREADABLE.items():
        if re.match(pattern, magic.removeprefix(BOM_UTF8)):
            raise InputError(
                f"{path} is {name}. psbench reads Parquet, and text such as CSV, plain or "
                "compressed with gzip, bzip2, xz or zstd: save the rows as one of those."
            )
    lines = first_lines(path)
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty.")
    if format or trained:
        return format, lines
    starts = [_cut(line) for line in lines if line.strip()]
    for name, form in _UNREADABLE_LINES.items():
        fits = [bool(re.match(form, line)) for line in starts]
        if fits[0] and 2 * sum(fits) > len(fits):  # a header would speak for a table
            raise InputError(
                f"{path} looks like {name}, which psbench does not read. Save the rows as CSV, "
                "LIBSVM or slot:id pairs. If it is a table, give --format csv or --format tsv."
            )
    return _format_of_pairs(path, starts), lines


def _cut(line: str) -> str:
    """Enough whole words to tell its format by."""
    return line if len(line) < _TELLING else line.lstrip()[:_TELLING].rsplit(None, 1)[0]


def _format_of_pairs(path: Path, lines: list[str]) -> str | None:
    """Most lines decide, so that a broken one is reported as such."""
    rows = [tokens for line in lines if (tokens := line.partition("#")[0].split())]
    rows = [tokens for tokens in rows if len(tokens) > 1 or not _BARE_LABEL.fullmatch(tokens[0])]
    fitting = [tokens for tokens in rows if _is_label_and_pairs(tokens)]
    # A table of clock times has a header, in which no name is a pair.
    if not rows or 2 * len(fitting) < len(rows) or not any(":" in token for token in rows[0]):
        return None
    if 2 * sum(tokens[-1].count(":") == 2 for tokens in fitting) > len(fitting):
        return "libffm"
    if 2 * sum(":" not in tokens[0] for tokens in fitting) >= len(fitting) or _has_weights(fitting):
        return "libsvm"

    pairs = [token.lower().split(":") for tokens in fitting for token in tokens if ":" in token]
    left, right = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    if left.isdisjoint(LABEL_NAMES) != right.isdisjoint(LABEL_NAMES):
        return "id:slot" if left.isdisjoint(LABEL_NAMES) else "slot:id"
    if max(len(left), len(right)) >= 2 * min(len(left), len(right)):  # ids outnumber slots
        return "slot:id" if len(left) < len(right) else "id:slot"
    raise InputError(
        f"Cannot tell which side of each pair in {path} names the slot. Give --format slot:id or "
        "--format id:slot."
    )


def _has_weights(rows: list[list[str]]) -> bool:
    """Whether they are LIBSVM's, with `label:weight` first. Numbered slots look much alike."""
    pairs = [[word.split(":") for word in row if not word.startswith("qid:")] for row in rows]
    if not all(is_number(part) for row in pairs for pair in row for part in pair):
        return False
    labels, weights = ({row[0][side] for row in pairs if len(row[0]) > side} for side in (0, 1))
    indices = [[float(pair[0]) for pair in row[1:]] for row in pairs]
    values = {pair[1] for row in pairs for pair in row[1:]}
    names_a_slot = len(labels) == 1 or (len(weights) == 1 and weights.isdisjoint(values))
    names_a_slot &= all(len(row[0]) == 2 for row in pairs)
    rising = all(a < b for row in indices for a, b in pairwise(row))
    return rising and labels <= {"0", "1", "+1", "-1"} and not names_a_slot


def _is_label_and_pairs(tokens: list[str]) -> bool:
    starts_well = is_number(tokens[0]) or _PAIR.fullmatch(tokens[0])
    return bool(starts_well) and len(tokens) > 1 and all(map(_PAIR.fullmatch, tokens[1:]))
