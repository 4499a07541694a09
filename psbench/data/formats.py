"""Which format a source is in. Its content decides, not its name."""

import re
from itertools import islice
from pathlib import Path

from psbench.config import choose
from psbench.data import sparse
from psbench.data.dataset import Encoding
from psbench.data.delimited import open_delimited
from psbench.data.fields import LABEL_NAMES, is_number
from psbench.data.reader import HEAD_ROWS, Reader
from psbench.data.source import Source, open_text
from psbench.errors import InputError

FORMATS = ("criteo", "csv", "tsv", "parquet", *sparse.FORMATS)

_UNREADABLE = {
    "a zip archive or a spreadsheet": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed with bzip2, xz or zstd": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a tar archive": rb"(?s:.{257})ustar[\0 ]",
    "JSON": rb'[\[\s]*\{\s*"',
}
_PAIR = re.compile(r'[^:,;|"]+(:[^:;|"]*){1,2}')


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
    rows = [
        tokens for tokens in rows if len(tokens) > 1 or not re.fullmatch(r"[-+.\d]+", tokens[0])
    ]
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
