"""The lines that train a model just as the benchmark measured it."""

import shlex
from dataclasses import replace

from psbench.bench import RunPlan
from psbench.config import flag
from psbench.runtime.placement import Placement
from psbench.runtime.settings import Settings
from psbench.strategies import FLAGS, declared


def recipe(plan: RunPlan, placement: Placement) -> list[str]:
    """A command and, for a user's own model, the call for their own program."""
    strategy = placement.name.partition("#")[0].partition("+")[0]
    given = {name: own for name, own in placement.options.items() if name in plan.settings.options}
    flags = {name for name, own in declared(placement.kind).items() if own is FLAGS.get(name)}
    defaults, ours = Settings().flat(), replace(plan.settings, options=given).flat()
    chosen = {name: own for name, own in ours.items() if name in defaults}
    chosen["validation_rows"] = None
    if plan.task._lr is not None:
        chosen |= dict.fromkeys(("optimizer", "sparse_optimizer", "sparse_lr"))
    chosen |= dict.fromkeys(FLAGS.keys() - flags)
    words = ["mpirun", "-n", str(plan.cluster.size), "python", "-m", "psbench", "train"]
    words += ["--strategy", strategy, "--checkpoint", "model"]
    for name, own in chosen.items():
        if own is not None and own != defaults[name]:
            words += [flag(name)] if own is True else [flag(name), str(own)]
    if not plan.task._wrapping:
        return [shlex.join(words)]
    roles = placement.team.roles
    keywords = {"strategy": strategy, **placement.options, "compress": placement.compress}
    if roles.servers:
        keywords |= {name: chosen[name] for name in ("servers", "server_nodes")}
        if roles.ranks_per_trainer > 1:
            keywords["ranks_per_trainer"] = roles.ranks_per_trainer
    text = ", ".join(f"{name}={own!r}" for name, own in keywords.items() if own is not None)
    call = f"optimizer = {plan.task._wrapping.format(text)}"
    rate = f", lr {plan.settings.lr:g}" if plan.task._lr is not None else ""
    call += f"  # {placement.batch_size} samples a batch{rate}"
    return [shlex.join(words), call] if plan.task._can_be_saved else [call]
