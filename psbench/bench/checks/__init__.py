"""Short runs, off the clock, that prove that a strategy computes the right thing."""

from dataclasses import replace

from threadpoolctl import threadpool_limits

from psbench.bench.checks.holdings import Mismatch
from psbench.bench.checks.lead import check_lead
from psbench.bench.checks.ledger import check_ledger
from psbench.bench.checks.serial import check_equals_serial
from psbench.bench.measure import Measurement
from psbench.bench.plan import Entrant, Plan
from psbench.errors import CannotRunError
from psbench.record import Check


def check(plan: Plan, entrant: Entrant) -> Check:
    """Collective. Each check ends with a verdict on the first worker, which all then share."""
    plan = replace(plan.compressing(None), checking=True)
    checks = [check_equals_serial] if entrant.kind.synchronous else [check_ledger]
    if not entrant.kind.synchronous and entrant.kind.lead_bound(plan.settings) is not None:
        checks.append(check_lead)
    details = []
    with threadpool_limits(entrant.team.threads):
        for run in checks:
            passed, detail, shortage = True, None, None
            try:
                detail = run(plan, entrant)
            except Mismatch as mismatch:
                passed, detail = False, str(mismatch)
            except CannotRunError as error:
                shortage = str(error)
            verdicts = plan.cluster.everyone.allgather([passed, detail, shortage])
            passed, detail, shortage = verdicts[entrant.team.roles.workers[0]]
            if shortage:
                raise CannotRunError(shortage)
            if not passed:
                return Check(passed=False, detail=detail)
            details.append(detail)
    return Check(passed=True, detail="; ".join(details))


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
