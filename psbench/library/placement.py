"""From a strategy's name and options to this rank's role."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from psbench.bench.plan import enter
from psbench.cluster.devices import Devices
from psbench.cluster.joining import allows_threads, cluster_of
from psbench.cluster.topology import Cluster
from psbench.config import Settings, choose, compression
from psbench.errors import CannotRunError, InputError
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Job, Strategy
from psbench.strategies.registry import require_strategy
from psbench.tables.backend import cpu_backend
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

_OPTIONS = (
    *("servers", "server_nodes", "staleness", "ranks_per_trainer", "merge_steps", "pull_every"),
    *("geo_steps", "compress", "threads", "timeout", "seed"),
)
_TIMEOUT_S = 1800.0  # a user's program may do much between two steps


def settings_for(
    strategy: str | type[Strategy], options: Mapping[str, Any]
) -> tuple[type[Strategy], Settings]:
    if isinstance(strategy, str):
        kind = STRATEGIES[name := STRATEGIES.spelled(strategy)]
    else:
        kind = require_strategy(strategy, name := getattr(strategy, "__name__", repr(strategy)))
    ours: dict[str, Any] = {"timeout": _TIMEOUT_S}
    for option in options.keys() - kind.defaults.keys():
        ours[choose("option", option, [*_OPTIONS, *kind.defaults])] = options[option]
    own = ",".join(f"{option}={options[option]}" for option in kind.defaults if option in options)
    compression(ours.get("compress"))
    kind.options_from(own)
    return kind, Settings(strategies=name, strategy_options=own, device="cpu", **ours)


class Placement:
    """Collective."""

    def __init__(
        self, strategy: str | type[Strategy], comm: object, options: Mapping[str, Any]
    ) -> None:
        kind, self.settings = settings_for(strategy, options)
        self.name, self.cluster = self.settings.strategies, cluster_of(comm, self.settings.timeout)
        self.agree({"the strategy": self.name} | {f"the option {k}": v for k, v in options.items()})
        if self.cluster.size == 1:
            kind = _alone(kind, self.cluster, self.settings)
        try:
            self._entrant = enter(
                self.cluster, self.settings, Devices(), cpu_backend(), self.name, kind
            )
        except CannotRunError as error:
            raise InputError(f"{self.name} cannot run here: {error}.") from error
        self.kind, self.team = self._entrant.kind, self._entrant.team
        self.servers = len(self.team.roles.servers)

    def agree(self, facts: Mapping[str, object]) -> None:
        """Raises on all ranks unless all have the same facts, in the same order."""
        first, *others = self.cluster.everyone.allgather({k: str(v) for k, v in facts.items()})
        for rank, theirs in enumerate(others, start=1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"{name} is {first.get(name, 'absent')} on rank 0, but "
                        f"{theirs.get(name, 'absent')} on rank {rank}. Make it the same on all."
                    )
            for ours, other in zip(first, theirs, strict=True):
                if ours != other:
                    raise InputError(
                        f"rank 0 has {ours} where rank {rank} has {other}. Give all the same order."
                    )

    def job(self, tables: Sequence[TableSpec], initial: Mapping[str, Array], **more: Any) -> Job:
        seeded = [replace(table, seed=self.settings.seed) for table in tables]
        job = replace(self._entrant.job(seeded, initial, self.settings), **more)
        if job.clip_norm is not None and not job.clip_norm > 0:
            raise InputError(f"clip_norm is {job.clip_norm}, but must be above 0.")
        clips_own = bool(job.clip_norm) and not self.kind.clips_mean(tables)
        if clips_own and self.kind.synchronous and len(self.team.roles.workers) > 1:
            raise InputError(
                f"{self.name} cannot apply clip_norm to this model's mean gradient. Use allreduce, "
                "sharded or ps-sync."
            )
        if self.settings.compress and any(table.dtype != "float32" for table in tables):
            raise InputError("compress needs float32 parameters: convert them, or drop it.")
        # These two change a gradient once all of it is known, so none can leave before.
        changed_late = clips_own or compression(self.settings.compress)[0] == "topk"
        return replace(job, overlap=job.overlap and not changed_late and allows_threads())


def _alone(kind: type[Strategy], cluster: Cluster, settings: Settings) -> type[Strategy]:
    """One process has no rank for a server, and nothing to distribute."""
    try:
        kind.roles(cluster, settings)
    except CannotRunError:
        return STRATEGIES["single"]
    return kind
