"""The command `predict`, which reads records and needs no MPI."""

import json
import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.cluster.cards import CARDS
from psbench.cluster.hardware import PROTOCOLS, RANKS_A_GPU, Hardware
from psbench.cluster.simulated.collectives import Profile
from psbench.config import (
    BITS_PER_S,
    BYTES,
    LONG_SECONDS,
    SECONDS,
    choose,
    flag,
    listed,
    quantity,
    whole_number,
)
from psbench.data.source import Bar
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.predict.buying import Advice, RealJob
from psbench.predict.calibration import Calibration
from psbench.predict.learning import Learning
from psbench.predict.machines import MOST_NODES, Candidate, Machine, candidates, read_machines
from psbench.predict.rehearsal import Entry
from psbench.predict.speed import MOST_PER_NODE, Predictor, Site
from psbench.predict.stored import stored
from psbench.report.study import Study
from psbench.strategies import STRATEGIES

_MOST_SITES = 256
_OF_A_MACHINE = (
    *("nodes", "bandwidth", "latency", "ranks_per_node", "cores_per_node", "server_nodes"),
    *("gpus_per_node", "gpu", "cuda_aware", "protocol", "profile", "servers", "batch_size"),
    *("node_memory", "price"),
)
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
    gpus_per_node: Annotated[str, typer.Option(help="GPUs on each node with workers.")] = "0",
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(CARDS)}.")] = Hardware.gpu,
    cuda_aware: Annotated[bool, typer.Option("--cuda-aware", help="MPI takes GPU memory.")] = False,
    profile: Annotated[Path | None, typer.Option(help="Of psbench comm on your own nodes.")] = None,
    protocol: Annotated[str, typer.Option(help="Between nodes: tcp or rdma.")] = "tcp",
    servers: Annotated[int | None, typer.Option(min=1, help="Default: the best number.")] = None,
    strategies: Annotated[
        str | None,
        typer.Option(help="Such as sharded+fp16, module:Class or all. Default: the records'."),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=2**22, help="Of a worker.")] = None,
    ranks_per_trainer: Annotated[int | None, typer.Option(min=1, help="As for run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    samples: Annotated[float | None, _of_the_job("That one worker would need, like 5e9.")] = None,
    rows: Annotated[float | None, _of_the_job("Of all sparse tables, like 2e9.")] = None,
    machines: Annotated[Path | None, _of_the_job("A TOML file of those on offer or owned.")] = None,
    node_memory: Annotated[str | None, _of_the_job("Of one node, like 256GB.")] = None,
    price: Annotated[float | None, _of_the_job("Of one node for an hour.")] = None,
    deadline: Annotated[str | None, _of_the_job("Like 90m, 12h or 3d.")] = None,
    html: Annotated[Path | None, _of_the_job("A page with the choice.")] = None,
) -> None:
    """Estimate speed and memory on other clusters; with --samples, also what a real job costs.

    A flag that describes a cluster may be a list.
    """
    sources = {name: context.get_parameter_source(name) for name in _OF_A_MACHINE}
    given = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    figures = {
        "--samples": samples,
        "--rows": rows,
        "--node-memory": node_memory and quantity("--node-memory", node_memory, BYTES),
        "--price": price,
        "--deadline": deadline and quantity("--deadline", deadline, LONG_SECONDS),
    }
    job = _job(figures, html, machines)
    if machines and given:
        raise InputError(f"--machines describes the clusters: drop {flag(given[0])}.")
    if profile and {"bandwidth", "latency"} & set(given):
        raise InputError("--profile has a bandwidth and a latency: drop yours.")
    if {"gpu", "cuda_aware"} & set(given) and "gpus_per_node" not in given:
        raise InputError("--gpu and --cuda-aware describe GPUs: add --gpus-per-node.")
    nodes = _NODES_TO_BUY if job and "nodes" not in given else nodes
    axes: dict[str, list[Any]] = {
        "nodes": _counts("--nodes", nodes, 1, MOST_NODES),
        "bandwidth": _quantities("--bandwidth", bandwidth, BITS_PER_S),
        "latency": _quantities("--latency", latency, SECONDS),
        "ranks_per_node": _counts("--ranks-per-node", ranks_per_node, 1, MOST_PER_NODE),
        "cores_per_node": [None],
        "spare_nodes": _counts("--server-nodes", server_nodes, 0, MOST_NODES),
        "gpus_per_node": _counts("--gpus-per-node", gpus_per_node, 0, 64),
        "gpu": [choose("--gpu value", gpu, CARDS)],
        "protocol": [choose("--protocol value", protocol, PROTOCOLS)],
        "profile": [profile and str(profile)],
    }
    if cores_per_node:
        axes["cores_per_node"] = _counts("--cores-per-node", cores_per_node, 1, 1024)
    shared: dict[str, Any] = {
        "servers": servers,
        "batch_size": batch_size,
        "cuda_aware": cuda_aware,
    }
    sites = [Site(hardware=own, **shared) for own in _grid(axes, "ranks_per_node" in given)]
    calibration = Calibration([run.record for run in Study.read(record).runs], rows)
    entries = _entries(calibration, strategies, ranks_per_trainer)
    unnamed = Machine(price=price or 1, memory_bytes=(job and job.node_bytes) or math.inf)
    clusters = [Candidate(site, unnamed, unnamed) for site in sites]
    if machines:
        clusters = list(candidates(read_machines(machines), calibration.table_bytes))
    # All that can be refused comes before the simulations.
    learning = Learning(calibration.records) if job else None
    sites = [cluster.site for cluster in clusters]
    for hardware in {site.hardware.profile: site.hardware for site in sites}.values():
        Profile.of(hardware)
    forecasts = Predictor(calibration).forecasts(sites, entries, Bar())
    advice = Advice(job, calibration, learning, clusters, forecasts) if job and learning else None
    from psbench.report import documents
    from psbench.report.advice import print_advice
    from psbench.report.forecasts import print_forecasts

    if as_json:
        print(json.dumps(stored(forecasts, advice), indent=1, allow_nan=False))
    elif advice is None:
        print_forecasts(calibration, [entry.name for entry in entries], forecasts)
    else:
        print_advice(advice)
        if html:
            documents.save(html, documents.advice_page(advice).encode())


def _grid(axes: dict[str, list[Any]], ranks_given: bool) -> list[Hardware]:
    if (count := math.prod(map(len, axes.values()))) > _MOST_SITES:
        raise InputError(f"the lists make {count} clusters. Ask for at most {_MOST_SITES}.")
    if not all(axes["bandwidth"]):
        raise InputError("--bandwidth must be above 0.")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for point in points:
        if point["gpus_per_node"] and not ranks_given:
            point["ranks_per_node"] = RANKS_A_GPU * point["gpus_per_node"]
        if point["gpus_per_node"] > point["ranks_per_node"]:
            raise InputError("each GPU needs a rank: raise --ranks-per-node.")
    return [Hardware(**point) for point in points]


def _entries(job: Calibration, text: str | None, ranks_per_trainer: int | None) -> list[Entry]:
    every = [name for name, kind in STRATEGIES.items() if kind.crosses_nodes]
    names = job.names() or every if text is None else listed(text) or [""]
    changes = {"ranks_per_trainer": ranks_per_trainer} if ranks_per_trainer else {}
    entries: dict[str, Entry] = {}
    for strategy, plus, method in (name.partition("+") for name in names):
        spelled = STRATEGIES.spelled(strategy, "all")
        for own in every if spelled == "all" else [spelled]:
            if not STRATEGIES[own].crosses_nodes:
                raise InputError(f"{own} cannot train across nodes. Leave it out of --strategies.")
            name = own + plus + method.partition(":")[0].lower()
            compress = method if ":" in method else job.compression(name)
            entry = Entry(name, STRATEGIES[own], job.settings(compress, **changes))
            if entries.setdefault(name, entry) != entry:
                raise InputError(f"--strategies has two kinds of {name}. Ask for one at a time.")
    return list(entries.values())


def _job(figures: dict[str, Any], html: Path | None, machines: Path | None) -> RealJob | None:
    for name, value in figures.items():
        if value is not None and not 0 < (value or 0) <= 1e18:
            raise InputError(f"{name} must be above 0, and at most 1e18.")
    samples, rows, node_bytes, price, deadline_s = figures.values()
    if samples is None:
        if node_bytes or price or deadline_s or html or machines:
            raise InputError("to say what to buy, predict needs the job's length: give --samples.")
        return None
    if html:
        require_writable("--html", html, ".html")
    return RealJob(
        samples=samples, rows=rows, node_bytes=node_bytes, price=price, deadline_s=deadline_s
    )


def _counts(flag: str, text: str, least: int, most: int) -> list[int]:
    return sorted({whole_number(flag, item, least, most) for item in listed(text) or [""]})


def _quantities(flag: str, text: str, units: Mapping[str, float]) -> list[float]:
    return sorted({quantity(flag, item, units) for item in listed(text) or [""]})
