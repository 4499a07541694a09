"""What `comm` measured, as a table for the terminal."""

from rich import box
from rich.table import Table

from psbench.record import CommRecord
from psbench.report.terminal import console, printable
from psbench.report.verdict import counted

_TITLES = ("roles", "bytes", "ms", "±", "MB/s", "MPI ms", "of MPI", "updating ms", "wrong")


def print_comm(record: CommRecord) -> None:
    cluster, out = record.cluster, console()
    table = Table("operation", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for title in _TITLES:
        table.add_column(f" {title}", justify="right", no_wrap=True)
    for result in record.results:
        trials, both_ways = result.trials_s["psbench"], result.operation == "push+pull"
        table.add_row(
            result.operation,
            f"{result.workers}w" + (f"+{result.servers}s" if result.servers else ""),
            f"{result.size_bytes:,}",
            f"{result.seconds * 1e3:,.3f}",
            f"{(max(trials) - min(trials)) / 2 / result.seconds:.0%}",
            f"{result.size_bytes * (1 + both_ways) / result.seconds / 1e6:,.1f}",
            f"{result.mpi_seconds * 1e3:,.3f}",
            f"{result.share_of_mpi:.2f}",
            f"{result.updating_seconds * 1e3:,.3f}" if result.updating_seconds else "-",
            f"{result.wrong_values:,}",
        )
    out.print(
        printable(
            f"Measured: {cluster.ranks} ranks on {counted(cluster.nodes, 'node')} with "
            f"{counted(cluster.cores, 'core')}, device {cluster.device}, {cluster.mpi}"
            + (f", network: {cluster.network}" if cluster.network else "")
        )
    )
    out.print(table)
    out.print(
        "ms: the median time of one operation by all workers at once, without the optimizer. "
        "±: half the range over trials. MB/s: one worker's bytes over that time. MPI ms: plain MPI "
        "moving the same bytes between host buffers. of MPI: psbench's share of that speed. "
        f"updating ms: with the servers' averaging and {record.optimizer} update. "
        "wrong: values that differed in a separate check."
    )
    if wrong := sum(result.wrong_values for result in record.results):
        console(stderr=True).print(f"psbench: {wrong:,} values arrived wrong. Run psbench doctor.")
