"""Failures that psbench explains in one message, which names the cause and the remedy."""

import textwrap


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, unit_s in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * unit_s:
            return counted(round(seconds / unit_s), unit)
    return counted(round(seconds), "second")


def gist(error: BaseException) -> str:
    """Another library's error, short enough to quote in a sentence."""
    text = textwrap.shorten(str(error).partition("\n\n")[0], 300, placeholder=" ...")
    return f"{type(error).__name__}: {text}".rstrip(".: ")


class PsbenchError(Exception):
    """The run cannot go on."""

    exit_code = 1


class InputError(PsbenchError):
    """A flag, a file or the launch is wrong."""

    exit_code = 2


class ServerDone(SystemExit):
    """Ends the program, with exit code 0, on a rank that was no worker, once the workers close."""


class Preempted(SystemExit):
    """Ends the program on every rank, once a signal's checkpoint is on the disk."""

    exit_code = 75  # EX_TEMPFAIL: run it again

    def __init__(self) -> None:
        super().__init__(self.exit_code)


class StalledError(PsbenchError):
    """A rank has been waited for too long. Another try may well succeed."""


class SaveError(PsbenchError):
    """A checkpoint could not be written. Every rank that took part raises it."""


class DivergedError(PsbenchError):
    """Training has produced values that are not finite."""


class CannotRunError(PsbenchError):
    """One strategy cannot run here. It is skipped, and the others still run."""


class InterruptedRunError(PsbenchError):
    exit_code = 130

    def __str__(self) -> str:
        return "interrupted."
