"""The command `predict`, which reads records and needs no MPI."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.cluster.hardware import PROTOCOLS
from psbench.config import (
    BITS_PER_S,
    BYTES,
    LONG_SECONDS,
    SECONDS,
    choose,
    listed,
    quantity,
    whole_number,
)
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.predict import PREDICTABLE, Calibration, crossovers, forecast, measured_error
from psbench.predict.buying import Advice, RealJob
from psbench.report.study import Study
from psbench.traffic import Site

_MOST_NODES, _MOST_PER_NODE, _MOST_SITES = 4096, 1024, 256
_NODES_TO_BUY = "1,2,4,8,16,32,64,128"


def _of_the_job(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="What to buy")


def predict(
    context: typer.Context,
    record: Annotated[
        list[Path],
        typer.Argument(metavar="RECORD...", help="Records of one job, or folders of them."),
    ],
    nodes: Annotated[
        str, typer.Option(help="Nodes with workers. With --samples: 1 to 128.")
    ] = "2,8,64",
    bandwidth: Annotated[str, typer.Option(help="Of a node's link: mbit or gbit.")] = "25gbit",
    latency: Annotated[str, typer.Option(help="One way: us or ms.")] = "50us",
    ranks_per_node: Annotated[str, typer.Option(help="Ranks on each node.")] = "4",
    cores_per_node: Annotated[str | None, typer.Option(help="Default: one a rank.")] = None,
    server_nodes: Annotated[str, typer.Option(help="Spare nodes, for servers only.")] = "0",
    protocol: Annotated[str, typer.Option(help="Between nodes: tcp or rdma.")] = "tcp",
    servers: Annotated[int | None, typer.Option(min=1, help="Default: the best number.")] = None,
    strategies: Annotated[str, typer.Option(help="Names, or all that cross nodes.")] = "all",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    samples: Annotated[float | None, _of_the_job("That one worker would need, like 5e9.")] = None,
    rows: Annotated[float | None, _of_the_job("Of all sparse tables, like 2e9.")] = None,
    node_memory: Annotated[str | None, _of_the_job("Of one node, like 256GB.")] = None,
    price: Annotated[float | None, _of_the_job("Of one node for an hour.")] = None,
    deadline: Annotated[str | None, _of_the_job("Like 90m, 12h or 3d.")] = None,
    html: Annotated[Path | None, _of_the_job("A page that plots cost against time.")] = None,
) -> None:
    """Estimate speed and memory on other clusters; with --samples, also what a real job costs.

    A flag that describes a cluster may be a list.
    """
    if samples and (source := context.get_parameter_source("nodes")) and source.name == "DEFAULT":
        nodes = _NODES_TO_BUY
    axes: dict[str, list[Any]] = {
        "nodes": _counts("--nodes", nodes, 1, _MOST_NODES),
        "bits_per_s": _quantities("--bandwidth", bandwidth, BITS_PER_S),
        "latency_s": _quantities("--latency", latency, SECONDS),
        "ranks_per_node": _counts("--ranks-per-node", ranks_per_node, 1, _MOST_PER_NODE),
    }
    if cores_per_node:
        axes["cores_per_node"] = _counts("--cores-per-node", cores_per_node, 1, _MOST_PER_NODE)
    axes["server_nodes"] = _counts("--server-nodes", server_nodes, 0, _MOST_NODES)
    axes["protocol"] = [choose("--protocol value", protocol, PROTOCOLS)]
    sites, names = _sites(axes), _strategies(strategies)
    figures = {
        "--samples": samples,
        "--rows": rows,
        "--node-memory": node_memory and quantity("--node-memory", node_memory, BYTES),
        "--price": price,
        "--deadline": deadline and quantity("--deadline", deadline, LONG_SECONDS),
    }
    job = _job(figures, html)
    calibration = Calibration(*(run.record for run in Study.read(record).runs), rows=rows)
    forecasts = [forecast(calibration, site, names, servers) for site in sites]
    advice = Advice(job, calibration, forecasts) if job else None
    if as_json:
        content = {"prediction_schema": 1, "predicted": True, "measured_error": measured_error()}
        content["forecasts"] = [asdict(entry) for entry in forecasts]
        content["crossovers"] = [asdict(entry) for entry in crossovers(forecasts)]
        print(json.dumps(content | (_stored(advice) if advice else {}), indent=1, allow_nan=False))
        return
    from psbench.report import documents
    from psbench.report.forecasts import print_advice, print_forecasts

    if advice is None:
        print_forecasts(calibration, names, forecasts)
        return
    print_advice(advice)
    if html:
        documents.save(html, documents.advice_page(advice).encode())


def _sites(axes: dict[str, list[Any]]) -> list[Site]:
    if (count := math.prod(map(len, axes.values()))) > _MOST_SITES:
        raise InputError(f"the lists make {count} clusters. Ask for at most {_MOST_SITES}.")
    if not all(axes["bits_per_s"]):
        raise InputError("--bandwidth must be above 0.")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [Site(**{"cores_per_node": point["ranks_per_node"]} | point) for point in points]


def _strategies(text: str) -> list[str]:
    known = [*PREDICTABLE, "all"]
    names = [choose("strategy across nodes", name, known) for name in listed(text) or [""]]
    return [name for name in PREDICTABLE if name in names or "all" in names]


def _job(figures: dict[str, Any], html: Path | None) -> RealJob | None:
    for name, value in figures.items():
        if value is not None and not 0 < (value or 0) <= 1e18:
            raise InputError(f"{name} must be above 0, and at most 1e18.")
    samples, rows, node_bytes, price, deadline_s = figures.values()
    if samples is None:
        if node_bytes or price or deadline_s or html:
            raise InputError("to say what to buy, predict needs the job's length: give --samples.")
        return None
    if html:
        require_writable("--html", html, ".html")
    return RealJob(
        samples=samples, rows=rows, node_bytes=node_bytes, price=price, deadline_s=deadline_s
    )


def _stored(advice: Advice) -> dict[str, Any]:
    return {
        "job": asdict(advice.job),
        "offers": [asdict(offer) for offer in advice.offers],
        "cheapest": advice.cheapest and asdict(advice.cheapest),
        "fastest": advice.fastest and asdict(advice.fastest),
    }


def _counts(flag: str, text: str, least: int, most: int) -> list[int]:
    return sorted({whole_number(flag, item, least, most) for item in listed(text) or [""]})


def _quantities(flag: str, text: str, units: Mapping[str, float]) -> list[float]:
    return sorted({quantity(flag, item, units) for item in listed(text) or [""]})
