"""Failures that psbench explains in one message, which names the cause and the remedy."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class PsbenchError(Exception):
    """The run cannot go on."""

    exit_code = 1


class InputError(PsbenchError):
    """A flag, a file or the launch is wrong."""

    exit_code = 2


class ServerDone(SystemExit):
    """Ends the program, with exit code 0, on a rank that was no worker, once the workers close."""


class DivergedError(PsbenchError):
    """Training has produced values that are not finite."""


class CannotRunError(PsbenchError):
    """One strategy cannot run here. It is skipped, and the others still run."""


class InterruptedRunError(PsbenchError):
    exit_code = 130

    def __str__(self) -> str:
        return "interrupted. Whatever had finished is saved."
