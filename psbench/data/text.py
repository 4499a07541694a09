"""A file's text, in blocks of whole lines."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from io import StringIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from psbench.data.cells import zero_byte
from psbench.errors import InputError

HEAD_ROWS, MOST_TITLE_ROWS = 1000, 20
LONGEST_ROW = 50_000_000  # characters
_BLOCK_CHARACTERS, _HEAD_CHARACTERS = 1 << 20, 1 << 22


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, Callable[[], float]]]:
    """Its decompressed bytes, and what share of those on the disk has been read."""
    try:
        # Opened without its name, a file is known by its content alone.
        with (
            os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw,
            xopen(raw, "rb", threads=0) as file,
        ):
            yield file, lambda: raw.tell() / max(os.fstat(raw.fileno()).st_size, 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it in UTF-8.") from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each kind of compression has an error of its own
        raise InputError(f"Cannot read {path}: {error}") from error


def first_bytes(path: Path) -> bytes:
    with _opened(path) as (file, _):
        return file.read(_HEAD_CHARACTERS)


def sample_of(files: Sequence[Path]) -> Path:
    """The file that shows the layout: the first with enough lines, or else the one with most."""
    counts = {}
    for path in files if len(files) > 1 else ():
        start = first_bytes(path)
        counts[path] = len(start.strip().splitlines())
        if counts[path] > MOST_TITLE_ROWS or len(start) == _HEAD_CHARACTERS:
            return path
    return max(counts, key=counts.__getitem__, default=files[0])


def blocks(path: Path, next_line: Callable[[], int]) -> Generator[tuple[str, float]]:
    """Each ends in a line break, and comes with the share of the file that has been read.

    A broken line is refused only when it is the next, since --max-rows may not reach it.
    """
    with _opened(path) as (binary, share_read), TextIOWrapper(binary, "utf-8-sig") as file:
        while text := file.read(_BLOCK_CHARACTERS):
            last = text.rfind("\n") + 1
            text += file.readline(LONGEST_ROW + 1 - len(text) + last)
            if not text.endswith("\n") and len(text) - last <= LONGEST_ROW:
                text += "\n"
            zero = text.find("\0")
            if sound := text.rfind("\n", 0, len(text) if zero < 0 else zero) + 1:
                yield text[:sound], share_read()
            if zero >= 0:
                raise zero_byte(f"{path}, line {next_line()}")
            if sound < len(text):
                raise InputError(
                    f"{path}, line {next_line()} has over {LONGEST_ROW:,} characters, which is "
                    "the most for a row. Give each row a line of its own."
                )


def first_lines(path: Path) -> list[str]:
    lines, characters = list[str](), 0
    for text, _ in blocks(path, lambda: len(lines) + 1):
        lines.extend(islice(StringIO(text), HEAD_ROWS - len(lines)))
        if len(lines) == HEAD_ROWS or (characters := characters + len(text)) > LONGEST_ROW // 4:
            break
    return lines
