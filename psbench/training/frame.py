"""What training and predicting share: one strategy, and a session that starts from a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from psbench.bench.plan import Entrant, Plan
from psbench.checkpoint.manifest import Manifest
from psbench.cluster.topology import Cluster
from psbench.errors import CannotRunError, InputError
from psbench.models.base import Model
from psbench.strategies import STRATEGIES
from psbench.strategies.session import Session
from psbench.training.saving import load

Outcome = TypeVar("Outcome")


def enter(plan: Plan, name: str) -> Entrant:
    """Collective."""
    try:
        return plan.entrant(name, STRATEGIES[name])
    except CannotRunError as error:
        raise InputError(f"--strategy {name} cannot run here: {error}.") from error


def is_first_on_node(cluster: Cluster) -> bool:
    return cluster.places[cluster.rank].node == cluster.rank


def in_session(
    plan: Plan,
    entrant: Entrant,
    model: Model,
    folder: Path,
    manifest: Manifest | None,
    work: Callable[[Session], Outcome],
) -> Outcome | None:
    """Collective. Workers and servers load any checkpoint and call `work`; other ranks wait."""
    cluster, members = plan.cluster, entrant.team.members

    def take_part() -> Outcome | None:
        if members is None:
            return None
        job = plan.job(entrant, model, plan.settings.seed)
        # Overflow is reported once, as divergence, and not by NumPy on every rank.
        quiet = np.errstate(all="ignore")
        with threadpool_limits(entrant.team.threads), quiet, Session(entrant.kind, job) as session:
            try:
                if manifest:
                    load(members, session.holding, folder, manifest, is_first_on_node(cluster))
                return work(session)
            except InputError as error:
                refusal = error  # all have it, so they can still close the session together
        raise refusal

    return cluster.everyone.together(take_part)
