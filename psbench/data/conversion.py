"""A user's labelled rows: recognised, checked as a whole, converted once, and then in the cache.

A source's content decides its format, not its name.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from psbench.config import choose
from psbench.data import sparse
from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.columns import (
    ROW_ID,
    Column,
    Profile,
    given_roles,
    given_separators,
    given_tables,
    hints_at_lists,
    known_roles,
)
from psbench.data.dataset import Encoding, StoredRows, write_rows
from psbench.data.delimited import open_delimited
from psbench.data.fields import LABEL_NAMES, is_number, label_class
from psbench.data.ids import Ids
from psbench.data.labels import choose_classes, find_label, label_kind
from psbench.data.objectives import Number
from psbench.data.reader import HEAD_ROWS, Decision, DenseError, Inputs, Reader
from psbench.data.source import KEY_VERSION, Source, open_text
from psbench.errors import InputError

FORMATS = ("criteo", "csv", "tsv", "parquet", *sparse.FORMATS)

RESPELLED = "ids such as 17.0 are read as 17"

_UNREADABLE = {
    "a zip archive or a spreadsheet": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed with bzip2, xz or zstd": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a tar archive": rb"(?s:.{257})ustar[\0 ]",
    "JSON": rb'[\[\s]*\{\s*"',
}
_BARE_LABEL = re.compile(r"[-+.\d]+")
_PAIR = re.compile(r'[^:,;|"]+(:[^:;|"]*){1,2}')


@dataclass(frozen=True)
class Table:
    """What a source's rows turned out to be."""

    encoding: Encoding  # without a scaling, which depends on which rows are trained on
    columns: list[Column]
    notes: list[str]

    @property
    def inputs(self) -> Inputs:
        positions = self.encoding.positions
        dense = {at: self.encoding.width(at) for at in positions("dense")}
        [label] = positions("label")
        slots, ids = positions("categorical"), ids_of(self.encoding)
        return Inputs(dense, slots, ids, label, self.encoding.classes)


def ids_of(encoding: Encoding) -> Ids:
    tables = encoding.tables or range(len(encoding.positions("categorical")))
    return Ids(encoding.separators, list(tables), encoding.key_version)


@contextmanager
def converted(
    source: Source, cache_dir: str | None, trained: Encoding | None = None
) -> Iterator[tuple[Table, StoredRows]]:
    """The rows are in file order; dense values are raw, and NaN where missing.

    `trained` describes the training rows, if these are test rows.
    """

    def write(folder: Path) -> None:
        def store(batches: Iterator[Batch]) -> None:
            shutil.rmtree(folder / "rows", ignore_errors=True)
            write_rows(folder / "rows", batches, lasting=True)

        (folder / "facts.json").write_text(json.dumps(asdict(read_table(source, store, trained))))

    kind = "test" if trained else "rows"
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
    reader = open_reader(source, trained)
    given = _trained_roles(reader, trained) if trained else given_roles(reader)
    label = trained.positions("label")[0] if trained else find_label(reader, given)
    kind = label_kind(reader, label, trained)
    fixed = known_roles(reader) | given
    everything = range(len(reader.names))
    maybe_dense = [at for at in everything if at not in fixed or fixed[at][0] == "dense"]
    profile = Profile(reader, label, maybe_dense + [label] * (kind == Number.kind))

    blocks = profile.counted_blocks()
    first, guess = next(blocks), None
    with suppress(InputError):  # The first block may hold only one class, for example.
        guess = _decide(profile, label, kind, given, trained).inputs
    source.progress("checking", 1)
    try:
        if guess:
            store(reader.batch(cells, guess) for cells in chain([first], blocks))
    except DenseError:
        guess = None
    for _ in blocks:
        pass  # The profile needs any that were not stored.

    table = _decide(profile, label, kind, given, trained)
    if profile.totals:
        profile.totals.refuse()
    if table.inputs != guess:
        store(reader.batch(cells, table.inputs) for cells in reader.blocks("converting again"))
    if reader.has_respelled and not trained:
        table.notes.append(f"{RESPELLED}. A model that has them apart needs key version 1")
    return table


def _decide(
    profile: Profile, label: int, kind: str, given: dict[int, Decision], trained: Encoding | None
) -> Table:
    reader, everything = profile.reader, range(len(profile.reader.names))
    known = trained.classes if trained else None
    classes = choose_classes(reader, label, kind, profile.labels, known)
    roles, notes = known_roles(reader) | given, list(reader.notes)
    if kind == Number.kind:
        profile.require_numbers(label, given=True)
        profile.check_points(label, True, notes)
    for at in everything:
        by_type = reader.format == "parquet" and roles.get(at) == reader.declared.get(at)
        if at not in roles:
            roles[at] = profile.decide_role(at, notes)
        elif by_type and profile.is_row_id(at):
            roles[at] = ROW_ID
        if roles[at][0] == "dense":
            profile.require_numbers(at, at in given)
            if trained or at not in given:
                profile.check_points(at, at in given, notes)
    _require_a_feature(reader, roles)

    options, slots = (
        reader.source.options,
        [at for at in everything if roles[at][0] == "categorical"],
    )
    if trained:
        separators, tables = trained.separators, trained.tables
    else:
        split, shared = given_separators(reader), given_tables(reader)
        separators = [split.get(at, "") for at in slots]
        tables = [slots.index(shared.get(at, at)) for at in slots]
        notes += hints_at_lists(reader, [at for at in slots if at not in split])
    widths = [*map(trained.width, everything)] if trained else profile.widths.tolist()
    spellings = {label_class(text): text for text in sorted(profile.labels, reverse=True)}
    encoding = Encoding(
        names=reader.names,
        roles=[roles[at][0] for at in everything],
        header=reader.header,
        separator=reader.separator,
        decimal_mark=reader.decimal_mark,
        classes=classes,
        key_version=trained.key_version if trained else options.key_version or KEY_VERSION,
        mean=[],
        deviation=[],
        format=reader.format,
        widths=widths,
        label_kind=kind,
        spellings=[spellings.get(name, name) for name in classes],
        separators=separators,
        tables=tables,
    )
    examples = [next(filter(None, texts), "") for texts in reader.head]
    columns = [Column(reader.names[at], *roles[at], examples[at], widths[at]) for at in everything]
    return Table(encoding, columns, notes + profile.notes)


def require_lists_fit(reader: Reader, trained: Encoding) -> None:
    """In delimited text, a list would pass for one id."""
    slots = zip_longest(trained.positions("categorical"), trained.separators)
    for at in trained.positions("dense") + [at for at, separator in slots if not separator]:
        if reader.separator and trained.width(at) > 1:
            raise InputError(
                f"{trained.names[at]!r} held lists in training, which {reader.path} cannot hold. "
                f"Give these rows as {trained.format} too."
            )


def _trained_roles(reader: Reader, trained: Encoding) -> dict[int, Decision]:
    remedy = "Give both files the same columns in the same order."
    if len(reader.names) != len(trained.names):
        raise InputError(
            f"{reader.path} has {len(reader.names)} columns, but the training file has "
            f"{len(trained.names)}. {remedy}"
        )
    for at, (name, expected) in enumerate(zip(reader.names, trained.names, strict=True)):
        if reader.header and trained.header and name.lower() != expected.lower():
            raise InputError(
                f"{reader.path} has {reader.describe(at)} where the training file has "
                f"{expected!r}. {remedy}"
            )
    require_lists_fit(reader, trained)
    return {at: (role, "as in training") for at, role in enumerate(trained.roles)}


def _require_a_feature(reader: Reader, roles: dict[int, Decision]) -> None:
    if any(role in ("dense", "categorical") for role, _ in roles.values()):
        return
    counters = [at for at, (_, reason) in roles.items() if reason == "numbers the rows"]
    if not counters:
        raise InputError(f"{reader.path} has a label but no features. Add a column of them.")
    roles[counters[-1]] = "dense", "counts up, but is the only feature"


def open_reader(source: Source, trained: Encoding | None) -> Reader:
    """`trained` describes the training rows, if these are rows to score or to predict."""
    format, lines = recognise(source, trained)
    if format == "parquet":
        from psbench.data.parquet import open_parquet  # imports DuckDB

        return open_parquet(source)
    if format and format in sparse.FORMATS:
        return sparse.open_sparse(source, lines, format, trained)
    label = trained.names[trained.positions("label")[0]] if trained else source.options.label
    return open_delimited(source, lines, format, label)


def recognise(source: Source, trained: Encoding | None) -> tuple[str | None, list[str]]:
    """The format, or None for delimited text of some kind, and the first lines of any text."""
    path, options = source.files[0], source.options
    format = options.format and choose("format", options.format, FORMATS)
    if options.slots and format not in (None, "multislot"):
        raise InputError(f"--slots describes MultiSlot text, not {format}. Drop one of the two.")
    format = "multislot" if options.slots else format
    if trained and trained.format in sparse.FORMATS:
        format = trained.format

    with open_text(path) as file:
        magic = file.buffer.read(512)
        if magic.startswith(b"PAR1") or format == "parquet":
            if format not in (None, "parquet"):
                raise InputError(f"{path} is a Parquet file, but {format} is expected.")
            return "parquet", []
        for name, pattern in _UNREADABLE.items():
            if re.match(pattern, magic):
                raise InputError(
                    f"{path} is {name}. psbench reads Parquet, and text such as CSV, plain or "
                    "gzipped: save the rows as one of those."
                )
        file.seek(0)
        lines = list(islice(file, HEAD_ROWS))
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty.")
    return format or (None if trained else _format_of_pairs(path, lines)), lines


def _format_of_pairs(path: Path, lines: list[str]) -> str | None:
    """Most lines decide, so that a broken one is reported as such."""
    rows = [tokens for line in lines if (tokens := line.partition("#")[0].split())]
    rows = [tokens for tokens in rows if len(tokens) > 1 or not _BARE_LABEL.fullmatch(tokens[0])]
    fitting = [tokens for tokens in rows if _is_label_and_pairs(tokens)]
    # A table of clock times has a header, in which no name is a pair.
    if not rows or 2 * len(fitting) < len(rows) or not any(":" in token for token in rows[0]):
        return None
    if 2 * sum(":" not in tokens[0] for tokens in fitting) >= len(fitting):
        triples = sum(tokens[-1].count(":") == 2 for tokens in fitting)
        return "libffm" if 2 * triples > len(fitting) else "libsvm"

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


def _is_label_and_pairs(tokens: list[str]) -> bool:
    starts_well = is_number(tokens[0]) or _PAIR.fullmatch(tokens[0])
    return bool(starts_well) and len(tokens) > 1 and all(map(_PAIR.fullmatch, tokens[1:]))
