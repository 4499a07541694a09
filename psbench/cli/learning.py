"""The command that measures learning apart from speed."""

from datetime import datetime
from pathlib import Path
from typing import Any

from psbench.bench import MeasuringOptions
from psbench.bench.learning import LearnSettings
from psbench.cli.flags import flags_of, on_all_ranks, with_flags
from psbench.cluster.launch import launch
from psbench.cluster.topology import RoleOptions
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.strategies import StrategyOptions

_OF_FLEETS = {*MeasuringOptions.declared(), *RoleOptions.declared(), *StrategyOptions.declared()}
_OF_FLEETS |= {"global_batch", "server_device", "share_gpus", "cuda_aware", "collectives"}


@with_flags(flags_of(LearnSettings, but=_OF_FLEETS - {"cap", "out", "threads"}))
def learn(given: dict[str, Any]) -> None:
    """Measure how many more samples large batches and stale gradients need. Without mpirun."""
    if launch().ranks > 1:
        raise InputError("learn trains in one process. Start it without mpirun.")
    given |= {"strategies": "single", "search": "lr", "repeats": 1}
    with on_all_ranks(LearnSettings.timeout) as (cluster, progress):
        from psbench.bench import runner
        from psbench.bench.learning import ladder
        from psbench.report.learning import print_learning
        from psbench.runtime.plan import make_plan

        out = Path(given.pop("out", None) or runner.default_out(datetime.now().astimezone()))
        settings = runner.checked(LearnSettings.of(**given, out=str(out)), ranks=1)
        require_writable("--out", out, ".json")
        progress("preparing the data", 0)
        record = ladder.learn(make_plan(cluster, settings), progress)
        print_learning(record)
        record.write(out)
