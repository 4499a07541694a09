"""Giving each rank of a user's program its role in a training, whether it is there to ask or not.

A rank that has left the program is absent. It learns of a later training in two messages: what
the wrapper was asked for, and, once the workers have agreed on the model, a blueprint of that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from psbench.cluster.devices import DeviceOptions, Devices, choose_devices
from psbench.cluster.group import Group
from psbench.cluster.program import Program
from psbench.errors import CannotRunError, InputError
from psbench.runtime.placement import Placement, from_keywords, place, required
from psbench.runtime.trees import encoded
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Strategy

# The module:function that makes a server's tables from plain facts, and those facts.
Blueprint = tuple[str, Any]
BLUEPRINT = b"B"  # how its message starts; an invitation is JSON


@dataclass(frozen=True)
class Ranks:
    """The ranks of one training, with their roles."""

    program: Program
    channel: int
    placement: Placement
    absent: list[int]

    @property
    def present(self) -> Group:
        """The others, who can compare their models."""
        group = self.placement.cluster.without(self.absent)
        assert group is not None
        return group

    def start(self, blueprint: Callable[[], Blueprint] | None) -> None:
        """On the ranks that are present, once nothing can be refused any more."""
        roles = self.placement.team.roles
        if self.absent:
            serving = [rank for rank in self.absent if rank in roles.servers]
            if serving and not blueprint:
                raise InputError(
                    f"rank {serving[0]} has served an earlier wrapper, and cannot build this "
                    "framework's optimizer by itself. Close each wrapper before the next, and "
                    "catch psbench.ServerDone around each."
                )
            facts = self.present.together(lambda: encoded(serving and blueprint and blueprint()))
            self.program.send(BLUEPRINT + facts, self.absent)
            self.placement.cluster.everyone.barrier()
        self.program.opened(self.channel, roles.workers)


def rendezvous(
    strategy: str | type[Strategy],
    comm: object,
    keywords: Mapping[str, Any],
    gpu: int | None = None,
) -> Ranks:
    """Collective. `gpu` is the number of the GPU that this rank's model is on."""
    timeout_s = from_keywords(strategy, keywords)[2].timeout
    program = Program.of(comm, timeout_s)
    channel = program.free_channel()
    named = strategy if isinstance(strategy, str) else f"{strategy.__module__}:{strategy.__name__}"
    program.invite({"strategy": named, "keywords": dict(keywords), "channel": channel})
    return assign_roles(program, strategy, keywords, channel, gpu, is_absent=False)


def assign_roles(
    program: Program,
    strategy: str | type[Strategy],
    keywords: Mapping[str, Any],
    channel: int,
    gpu: int | None = None,
    is_absent: bool = True,
) -> Ranks:
    name, kind, settings = from_keywords(strategy, keywords)
    cluster = program.cluster(settings.timeout, channel)
    absent = [rank for rank, away in enumerate(cluster.everyone.allgather(is_absent)) if away]
    facts = {f"the option {option}": keywords[option] for option in keywords}
    cluster.everyone.require_same({"the strategy": name.rpartition(":")[2], **facts})
    devices = Devices()
    if any(cluster.everyone.allgather(gpu is not None)):
        if not kind.runs_on_gpus:
            raise InputError(
                f"the strategy {name} has no GPU path. Choose another, or train on the CPU."
            )
        devices = choose_devices(cluster, DeviceOptions(device="cuda", share_gpus="on"), gpu)
        devices.announce(cluster)
    backend = devices.backend(cluster.rank)
    with required(name):
        try:
            placement = place(cluster, settings, name, kind, devices, backend, absent)
        except CannotRunError:
            if cluster.size > 1:
                raise
            # One process has no rank for a server, and nothing to distribute.
            placement = place(cluster, settings, name, STRATEGIES["single"], devices, backend)
    cluster.without(absent)  # collective the first time, so the absent ranks must take part
    return Ranks(program, channel, placement, absent)
