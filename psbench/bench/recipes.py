"""The lines that train a model just as the benchmark measured it."""

import shlex

from psbench.bench import RunPlan
from psbench.config import flag
from psbench.runtime.placement import Placement
from psbench.runtime.settings import Settings
from psbench.strategies import FLAGS, declared


def recipe(plan: RunPlan, placement: Placement) -> list[str]:
    """A command and, for a user's own model, the call for their own program."""
    strategy = placement.name.partition("#")[0].partition("+")[0]
    defaults = Settings.of().flat()
    chosen = {name: own for name, own in plan.settings.flat().items() if name in defaults}
    chosen["validation_rows"] = None
    if plan.task._lr is not None:
        chosen |= dict.fromkeys(("optimizer", "sparse_optimizer", "sparse_lr"))
    chosen |= {name: None for name in FLAGS if name not in declared(placement.kind)}
    own_options = {n: v for n, v in placement.options.items() if v is not None}
    chosen["strategy_options"] = (
        ",".join(f"{name}={own}" for name, own in own_options.items() if name not in FLAGS) or None
    )
    words = ["mpirun", "-n", str(plan.cluster.size), "python", "-m", "psbench", "train"]
    words += ["--strategy", strategy, "--checkpoint", "model"]
    for name, own in chosen.items():
        if own is not None and own != defaults[name]:
            words += [flag(name)] if own is True else [flag(name), str(own)]
    if not plan.task._wrapping:
        return [shlex.join(words)]
    roles = placement.team.roles
    keywords = {"strategy": strategy, **own_options, "compress": placement.compress}
    if roles.servers:
        keywords |= {name: chosen[name] for name in ("servers", "server_nodes")}
        if roles.ranks_per_trainer > 1:
            keywords["ranks_per_trainer"] = roles.ranks_per_trainer
    given = ", ".join(f"{name}={own!r}" for name, own in keywords.items() if own is not None)
    call = f"optimizer = {plan.task._wrapping.format(given)}"
    rate = f", lr {plan.settings.lr:g}" if plan.task._lr is not None else ""
    call += f"  # {placement.batch_size} samples a batch{rate}"
    return [shlex.join(words), call] if plan.task._can_be_saved else [call]
