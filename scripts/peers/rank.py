"""A rank of psbench that stays alive between rounds, and measures what it is asked to.

Each rank waits on a socket of its own, where it takes no time from the side being measured.
"""

import gc
import json
import socket
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from job import BATCH, RATES, WIDTH

from psbench.bench import RunSettings
from psbench.cli.flags import on_all_ranks

with on_all_ranks(RunSettings.timeout) as (cluster, _), socket.socket(socket.AF_UNIX) as link:
    from psbench.bench.checks import audit
    from psbench.bench.measure import measure, warmed_up
    from psbench.data.dataset import Dataset
    from psbench.runtime.placement import Placement
    from psbench.runtime.plan import Plan, make_plan
    from psbench.runtime.settings import with_known_names
    from psbench.strategies import STRATEGIES

    @cache
    def entered(
        folder: str, model: str, strategy: str, servers: int | None
    ) -> tuple[Plan, Placement]:
        dataset = Dataset.open(Path(folder))
        settings = RunSettings.of(
            **{"device": "cpu", "batch_size": BATCH, "width": WIDTH, "samples": len(dataset.train)},
            **{"model": model, "lr": RATES[model], "servers": servers},
        )
        plan = make_plan(cluster, with_known_names(settings), dataset)
        placement = warmed_up(plan, plan.place(strategy, STRATEGIES[strategy]))
        gc.collect()
        gc.freeze()  # as psbench's runner does
        return plan, placement

    link.connect(sys.argv[1])
    for line in link.makefile():
        *entrant, samples, seed = json.loads(line)
        plan, placement = entered(*entrant)
        plan = replace(plan, settings=replace(plan.settings, seed=seed))
        found = measure(plan, placement, plan.model(placement.backend), [samples], repeat=0)
        if failed := audit(found, samples):
            raise RuntimeError(failed.detail)
        speed, auc = samples / found.seconds, found.curve[-1].score
        reply = {"samples_per_s": speed, "auc": auc, "threads": found.threads}
        link.sendall(json.dumps(reply).encode() + b"\n")
