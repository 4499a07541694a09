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

from job import BATCH, LR, WIDTH

from psbench.cli.ranks import on_all_ranks
from psbench.config import Settings

with on_all_ranks(Settings.timeout) as (cluster, _), socket.socket(socket.AF_UNIX) as link:
    from psbench.bench.checks import audit
    from psbench.bench.defaults import with_known_names
    from psbench.bench.measure import measure
    from psbench.bench.plan import Entrant, Plan
    from psbench.bench.planning import make_plan
    from psbench.bench.warming import warmed_up
    from psbench.data.dataset import Dataset
    from psbench.strategies import STRATEGIES

    dataset = Dataset.open(Path(sys.argv[1]))
    shared = Settings(
        device="cpu", batch_size=BATCH, lr=LR, width=WIDTH, samples=len(dataset.train)
    )

    @cache
    def entered(strategy: str, servers: int | None) -> tuple[Plan, Entrant]:
        plan = make_plan(cluster, with_known_names(replace(shared, servers=servers)), dataset)
        entrant = warmed_up(plan, plan.entrant(strategy, STRATEGIES[strategy]))
        gc.collect()
        gc.freeze()  # as psbench's runner does
        return plan, entrant

    link.connect(sys.argv[2])
    for line in link.makefile():
        strategy, servers, samples, seed = json.loads(line)
        plan, entrant = entered(strategy, servers)
        plan = replace(plan, settings=replace(plan.settings, seed=seed))
        found = measure(plan, entrant, plan.model(entrant.backend), [samples], repeat=0)
        if failed := audit(found, samples):
            raise RuntimeError(failed.detail)
        speed, auc = samples / found.seconds, found.curve[-1].auc
        reply = {"samples_per_s": speed, "auc": auc, "threads": found.threads}
        link.sendall(json.dumps(reply).encode() + b"\n")
