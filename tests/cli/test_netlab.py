import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

NETLAB = Path(__file__).parents[2] / "scripts" / "netlab"
LOOK = """
import json, os, subprocess
from mpi4py import MPI

def shown(*command):
    return json.loads(subprocess.check_output([command[0], "-json", *command[1:]]))

world = MPI.COMM_WORLD
world.Bcast(bytearray(1_000_000))
world.Barrier()
[queue] = shown("tc", "-stats", "qdisc", "show", "dev", "eth0")
seen = world.gather([queue, shown("ip", "route"), os.environ["PSBENCH_NETWORK"]])
if seen:
    print(json.dumps(seen))
MPI.Finalize()
raise SystemExit(7)
"""


def netlab(*arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": "60"}
    return subprocess.run(
        [NETLAB, *arguments], env=environment, capture_output=True, text=True, timeout=90
    )


def test_traffic_crosses_shaped_links_with_no_route_out():
    done = netlab("--bandwidth", "200mbit", sys.executable, "-c", LOOK)
    if done.stderr.startswith("netlab: "):
        pytest.skip(done.stderr)
    assert done.returncode == 7, done.stderr
    (sender, routes, label), (receiver, *_) = json.loads(done.stdout.splitlines()[0])
    assert (sender["kind"], sender["options"]["rate"]) == ("tbf", 200e6 / 8)
    assert sender["bytes"] > 1_000_000 > receiver["bytes"]
    assert [route["dst"] for route in routes] == ["10.77.0.0/24"]
    assert label == "2 hosts, 200mbit"
    assert not Path("/run/netns/host0").exists()


ECHO = """
import time
from mpi4py import MPI

world, times = MPI.COMM_WORLD, []
for _ in range(5):
    began = time.perf_counter()
    for call in (world.Send, world.Recv)[:: -1 if world.rank else 1]:
        call(bytearray(1), 1 - world.rank)
    times.append(time.perf_counter() - began)
sent = bytes(range(250)) * 4000
assert world.bcast(sent) == sent
if world.rank == 0:
    print(min(times))
"""


def test_no_round_trip_beats_the_latency_and_lost_packets_are_sent_again():
    done = netlab("--latency=20ms", "--jitter=1ms", "--loss=1%", sys.executable, "-c", ECHO)
    if done.stderr.startswith("netlab: "):
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) >= 0.04


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--hosts", "1", "true"], "--hosts is '1'"),
        (["--hosts=4", "-n", "3", "true"], "--ranks is '3'"),
        (["--bandwidth", "fast", "true"], "such as 200mbit"),
        (["--latency", "2", "true"], "such as 500us"),
        (["--loss", "0.1", "true"], "--loss is '0.1'"),
        (["--hosts"], "needs a value"),
        ([], "no command"),
    ],
)
def test_bad_flags_are_refused(arguments, expected):
    done = netlab(*arguments)
    assert (done.returncode, expected in done.stderr) == (2, True), done.stderr
