"""Short runs, off the clock, that prove that a strategy computes the right thing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from psbench.bench import RunPlan
from psbench.bench.checks.ledger import check_ledger
from psbench.bench.checks.serial import check_equals_serial
from psbench.bench.checks.servers import check_lead, check_replay, check_row_age
from psbench.bench.checks.tables import Mismatch
from psbench.bench.measure import Measurement
from psbench.errors import CannotRunError
from psbench.record import Check
from psbench.runtime.placement import Placement


def check(plan: RunPlan, placement: Placement) -> Check:
    """Collective. Each check ends with a verdict on the first worker, which all then share."""
    kind, plan = placement.kind, replace(plan, checking=True)
    plain = replace(placement, compress=None)
    checks = [partial(check_equals_serial, plan, plain)]
    if not kind.synchronous:
        checks.insert(0, partial(check_ledger, plain))
        if kind.uses_servers and kind.sends_gradients:
            checks.append(partial(check_replay, plan.settings, plain))
        if kind.lead_bound(placement.options) is not None:
            checks.append(partial(check_lead, plain))
        if kind.row_bound(placement.options) is not None:
            checks.append(partial(check_row_age, plain))
    if placement.compress and kind.sends_gradients:
        checks.append(partial(check_ledger, placement))
    everyone, details = plan.cluster.everyone, []
    for run in checks:
        verdicts = everyone.allgather(everyone.agree(partial(_verdict, run), CannotRunError))
        passed, detail = verdicts[placement.team.roles.workers[0]]
        if not passed:
            return Check(passed=False, detail=detail)
        details.append(detail)
    return Check(passed=True, detail="; ".join(details))


def _verdict(run: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, run()
    except Mismatch as mismatch:
        return False, str(mismatch)


def audit(measurement: Measurement, samples: int) -> Check | None:
    """A failed check, if the timed run itself lost or repeated work."""
    sent = sum(worker.pushes_sent for worker in measurement.workers)
    holders = measurement.servers or measurement.workers
    for applied in (holder.pushes_applied for holder in holders):
        if applied != sent:
            detail = f"the timed run sent {sent} pushes, but applied {applied}"
            return Check(passed=False, detail=detail)
    if measurement.samples != samples:
        detail = f"the timed run trained on {measurement.samples} samples, not {samples}"
        return Check(passed=False, detail=detail)
    return None
