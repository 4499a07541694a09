"""A wrapper's optimizers as plain data, for a server that has left the user's program."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from psbench.errors import InputError
from psbench.importing import imported
from psbench.library.rank import Arrange
from psbench.library.rendezvous import Blueprint
from psbench.runtime.placement import Placement
from psbench.torch.describing import Description
from psbench.torch.link import Link


def blueprint_of(
    optimizers: Sequence[torch.optim.Optimizer],
    description: Description,
    job_options: Mapping[str, Any],
) -> Blueprint:
    usual = {*vars(_blank(torch.optim.SGD, {})), "step", "_opt_called"}
    kinds = []
    for own in optimizers if description["groups"] else ():
        kind = type(own)
        if "." in kind.__qualname__:
            raise InputError(
                f"a server of an earlier wrapper cannot rebuild {kind.__name__}, which is not "
                "defined at the top of a module. Change that, or close each wrapper before the "
                "next and catch psbench.ServerDone around each."
            )
        more = {name: value for name, value in vars(own).items() if name not in usual}
        kinds.append((f"{kind.__module__}:{kind.__name__}", own.defaults, more))
    facts = {"optimizers": kinds, "description": description, "options": job_options}
    return f"{__name__}:arranger", facts


def arranger(placement: Placement, facts: Mapping[str, Any]) -> Arrange:
    optimizers = []
    for reference, defaults, more in facts["optimizers"]:
        optimizers.append(_blank(imported("optimizer", reference), defaults))
        vars(optimizers[-1]).update(more)

    def arrange(description: Description | None) -> Any:
        link = Link(torch.nn.Module(), optimizers, description or facts["description"], placement)
        return link.bundles, placement.job(link.tables, {}, **link.job_options, **facts["options"])

    return arrange


def _blank(kind: type[torch.optim.Optimizer], defaults: dict[str, Any]) -> torch.optim.Optimizer:
    """Without parameters, and without calling its constructor, whose arguments are unknown."""
    optimizer = object.__new__(kind)
    torch.optim.Optimizer.__init__(optimizer, [torch.zeros(1)], defaults)
    optimizer.param_groups = []
    return optimizer
