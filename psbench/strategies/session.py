"""The frame in which workers and servers carry out a job together."""

from collections.abc import Callable
from typing import TypeVar

from psbench.errors import CannotRunError
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Contents

Outcome = TypeVar("Outcome")


class Session:
    """One rank's role in a job. All is collective over the team's members.

    Between calls of `run`, every push is applied and each rank may read or change its `holding`.
    """

    def __init__(self, kind: type[Strategy], job: Job) -> None:
        self.strategy = kind(job) if job.team.workers else None
        self._server = kind.server(job) if job.team.members and not job.team.workers else None
        holder = self.strategy or self._server
        self.holding = holder.holding if holder else None

    def run(self, work: Callable[[Strategy], Outcome]) -> Outcome | None:
        """Workers call `work`, while servers serve them."""
        self.serve()
        if not self.strategy:
            return None
        outcome = work(self.strategy)
        self.strategy.pause()
        return outcome

    def serve(self) -> None:
        """On a server, returns once the workers have paused."""
        if self._server:
            self._server.serve()

    def close(self) -> None:
        if self.strategy:
            self.strategy.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # CannotRunError is raised on all workers alike. After any other error they cannot meet.
        if error is None or isinstance(error, CannotRunError):
            self.close()


def run_job(
    kind: type[Strategy], job: Job, work: Callable[[Strategy], Outcome], keep: bool = False
) -> tuple[Outcome | None, dict[str, Contents]]:
    """What `work` returned and, if `keep`, the tables that this rank ended with."""
    with Session(kind, job) as session:
        outcome = session.run(work)
        return outcome, session.holding.store.contents() if keep and session.holding else {}
