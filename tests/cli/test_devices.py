"""The GPU flags and `doctor`, from the command line."""

import importlib.util
import re
import textwrap
import zipfile
from pathlib import Path

import pytest

from helpers import launch, strict_json, the_message, write_table
from psbench.cluster.gpu import gpu_for

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"}
SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1"}
needs_simulator = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda"
)


@pytest.mark.parametrize(
    ("gpus", "share", "expected"),
    [
        (1, False, [0, 0, 0, 0]),
        (2, False, [0, 1, None, None]),
        (2, True, [0, 1, 0, 1]),
        (8, False, [0, 1, 2, 3]),
    ],
)
def test_ranks_take_gpus_in_order(gpus, share, expected):
    assert [gpu_for(place, gpus, share) for place in range(4)] == expected


def test_cuda_without_a_gpu_says_what_is_missing(tmp_path):
    message = the_message(launch("--device", "cuda", ranks=2, cwd=tmp_path, env=NO_GPU), 2)
    assert re.search("no usable GPU: .*(Install|Check nvidia-smi)", message)


def started_after(tmp_path, prelude):
    """Keywords of `launch` for psbench on a host that this code has changed."""
    script = tmp_path / "start.py"
    script.write_text(f"{textwrap.dedent(prelude)}\nfrom psbench.cli import main\nmain()\n")
    return {"program": (script,), "cwd": tmp_path}


def small_run(tmp_path):
    table = write_table(tmp_path / "table.csv", 30)
    return "--data", table, "--model", "logistic", "--batch-size", 4, "--epochs", 1


def with_driver(tmp_path, cupy, code=0):
    """The driver sees one GPU, and `cupy` is the source of that package."""
    (tmp_path / "cupy.py").write_text(cupy)
    prelude = f"""
        import ctypes
        from types import SimpleNamespace
        from psbench import machine

        machine.has_nvidia_device = lambda: True

        def gives(value):
            return lambda *given: setattr(given[-1].contents, "value", value)

        driver = SimpleNamespace(
            cuInit=lambda flags: {code},
            cuGetErrorString=gives(b"driver mismatch"),
            cuDeviceGetCount=gives(1),
            cuDriverGetVersion=gives(12080),
        )
        real = ctypes.CDLL
        ctypes.CDLL = lambda n, *a, **k: driver if n == "libcuda.so.1" else real(n, *a, **k)
    """
    return started_after(tmp_path, prelude) | {"env": {"NUMBA_ENABLE_CUDASIM": "0"}}


@pytest.mark.parametrize(
    ("cupy", "code", "expected"),
    [
        ("import no_such_thing", 0, "no_such_thing is not installed. Install .* cuda12"),
        ("raise ImportError('advice') from OSError('too old')", 0, "OSError: too old.* cuda12"),
        ("import numpy; numpy.gone", 0, 'cannot use NumPy .* "numpy<2.5"'),
        ("", 34, "only the toolkit's stub.* LD_LIBRARY_PATH"),
        ("", 803, r"driver does not start \(driver mismatch\)"),
    ],
)
def test_doctor_says_why_a_gpu_is_not_used(tmp_path, cupy, code, expected):
    done = launch("doctor", **with_driver(tmp_path, cupy, code))
    assert done.returncode == 0, done.stderr
    assert re.search(f"GPUs none in use -> .*{expected}", " ".join(done.stdout.split()))


def test_every_command_says_why_a_gpu_is_not_used(tmp_path):
    host, data = with_driver(tmp_path, "raise ImportError('too old')"), small_run(tmp_path)
    commands = [
        (*data, "--strategies", "single", "--repeats", 1, "--out", "r.json"),
        ("train", *data, "--strategy", "single", "--checkpoint", "model"),
        ("infer", *data[:2], "--checkpoint", "model", "--out", "p.csv"),
    ]
    for command in commands:
        done = launch(*command, **host)
        assert done.returncode == 0, done.stderr
        assert re.search("Warning: A GPU is not used: .*too old", done.stderr)
    assert "too old" in str(strict_json(tmp_path / "r.json")["warnings"])
    assert "too old" in the_message(launch(*data, "--device", "cuda", **host), 2)


@needs_simulator
def test_ranks_with_a_gpu_work_though_the_first_has_none(tmp_path):
    prelude = """
        import psbench.cluster.gpu
        psbench.cluster.gpu.gpu_for = lambda place, gpus, share: 0 if place else None
    """
    host = started_after(tmp_path, prelude) | {"ranks": 2, "env": SIMULATOR}
    flags = *small_run(tmp_path), "--device", "cuda"
    done = launch(
        *flags, "--strategies", "single,ps-sync", "--repeats", 1, "--out", "r.json", **host
    )
    assert done.returncode == 0, done.stderr
    results = strict_json(tmp_path / "r.json")["results"]
    assert [(r["device"], r["workers"], r["servers"]) for r in results] == [
        ("cuda-sim", 1, 0),
        ("cuda-sim", 1, 1),
    ]
    assert "did not fit" not in done.stderr
    done = launch("train", *flags, "--strategy", "single", "--checkpoint", "model", **host)
    assert "held-out rows" in done.stdout
    assert "saved" in done.stderr


def with_nccl(tmp_path, connect):
    """Each rank sees one GPU, its own, and `connect` is what NCCL does to make a communicator."""
    prelude = f"""
        import os, time
        from unittest import mock
        from psbench.cluster import nccl
        from psbench_kernels.cuda import device

        def connect(size, shared_id, rank):
            {connect}

        device.bus_id = lambda: str(os.getpid())
        nccl.library = lambda: mock.Mock(get_unique_id=lambda: b"id", NcclCommunicator=connect)
    """
    return started_after(tmp_path, prelude) | {"ranks": 2, "env": SIMULATOR}


@needs_simulator
def test_where_nccl_cannot_connect_collectives_go_by_mpi(tmp_path):
    host = with_nccl(tmp_path, "raise RuntimeError('invalid device ordinal')")
    flags = *small_run(tmp_path), "--device", "cuda", "--strategies", "allreduce", "--repeats", 1
    done = launch(*flags, "--out", "r.json", **host)
    assert done.returncode == 0, done.stderr
    record = strict_json(tmp_path / "r.json")
    assert record["cluster"]["collectives"] == "mpi"
    assert re.search("by MPI: .*invalid device ordinal.*--gpus-per-task", str(record["warnings"]))
    message = the_message(launch(*flags, "--collectives", "nccl", **host), 2)
    assert "invalid device ordinal" in message


@needs_simulator
@pytest.mark.parametrize(
    ("connect", "expected"),
    [("time.sleep(1000)", "no answer in 5 s"), ("return mock.Mock()", "its sum was wrong")],
)
def test_doctor_tries_nccl(tmp_path, connect, expected):
    done = launch("doctor", "--device", "cuda", "--timeout", 5, **with_nccl(tmp_path, connect))
    assert f"NCCL does not work -> NCCL failed ({expected})" in " ".join(done.stdout.split())


@needs_simulator
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", "works"),
        (
            "device.shared_block = mock.Mock(side_effect=OSError('no'))",
            r"does not work -> hogwild cannot run: .*\(no\)",
        ),
    ],
)
def test_doctor_tries_ipc(tmp_path, change, expected):
    prelude = f"from unittest import mock\nfrom psbench_kernels.cuda import device\n{change}"
    host = started_after(tmp_path, prelude)
    done = launch("doctor", "--device", "cuda", ranks=2, env=SIMULATOR, **host)
    assert re.search(f"CUDA IPC {expected}", " ".join(done.stdout.split()))


def with_graphs(tmp_path, change):
    """Two ranks, of which the second has had this change made to its graphs."""
    prelude = f"""
        import os
        from unittest import mock
        from psbench_kernels.cuda.simulator.launch import Graph

        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            {change}
    """
    return started_after(tmp_path, prelude) | {"ranks": 2, "env": SIMULATOR}


NO_CAPTURE = "Graph.__init__ = mock.Mock(side_effect=RuntimeError('refused'))"
FROZEN_ARGUMENTS = (
    "Graph.replay = lambda g, new, real=Graph.replay: real(g, vars(g).setdefault('old', new))"
)


@needs_simulator
@pytest.mark.parametrize(
    ("change", "expected", "fatal"),
    [
        ("pass", "a capture and its replays work", False),
        (NO_CAPTURE, "do not work -> Capture fails (RuntimeError: refused)", False),
        (FROZEN_ARGUMENTS, "a replay gives wrong values", True),
    ],
)
def test_doctor_tries_a_graph(tmp_path, change, expected, fatal):
    done = launch("doctor", "--device", "cuda", **with_graphs(tmp_path, change))
    assert f"CUDA graphs {expected}" in " ".join(done.stdout.split())
    assert bool(done.returncode) == fatal


@needs_simulator
def test_where_a_capture_fails_the_run_goes_on_and_its_record_says_so(tmp_path):
    flags = *small_run(tmp_path), "--device", "cuda", "--strategies", "allreduce", "--repeats", 1
    done = launch(*flags, "--out", "r.json", **with_graphs(tmp_path, NO_CAPTURE))
    assert done.returncode == 0, done.stderr
    record = strict_json(tmp_path / "r.json")
    assert record["graph_failure"] == "RuntimeError: refused"
    assert record["results"][0]["check"]["passed"]
    assert "Warning: A CUDA graph could not be captured (RuntimeError: refused)" in done.stderr


@needs_simulator
@pytest.mark.parametrize("aware", ["auto", "on"])
def test_a_simulated_run_says_what_it_was(tmp_path, aware):
    table = write_table(tmp_path / "table.csv", 30)
    flags = (
        "--data",
        table,
        "--model",
        "logistic",
        "--batch-size",
        4,
        "--epochs",
        1,
        "--repeats",
        1,
    )
    choice = ("--device", "cuda", "--cuda-aware", aware, "--strategies", "ps-sync,heter,hogwild")
    done = launch(*flags, *choice, "--out", "r.json", ranks=2, cwd=tmp_path, env=SIMULATOR)
    assert done.returncode == 0, done.stderr
    record = strict_json(tmp_path / "r.json")
    assert (record["cluster"]["device"], record["cluster"]["cuda_aware"]) == (
        "cuda-sim",
        aware == "on",
    )
    assert [result["device"] for result in record["results"]] == ["cuda-sim"] * 3
    assert record["graph_failure"] is None
    assert ("staged through the host" in done.stderr) == (aware == "auto")
    assert ("--cuda-aware on, but" in done.stderr) == (aware == "on")
    assert "(heter) are understated" in " ".join(done.stdout.split())


def test_doctor_tries_every_link():
    done = launch("doctor", "--servers", 2, ranks=4, env=NO_GPU)
    assert done.returncode == 0, done.stderr
    for line in (
        "MPI +\\w",
        "nodes +1, with 4",
        "cores",
        "shared memory",
        "GPUs +none",
        "messages +whole between 2",
    ):
        assert len(re.findall(f"^{line}", done.stdout, re.MULTILINE)) == 1


def test_gpu_check_uses_the_wheels_and_fails_where_nothing_was_tested(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytest-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pytest.py", "print('7 skipped by the wheel')")
    script = Path(__file__).parents[2] / "scripts" / "gpu-check"
    flags = "--wheels", tmp_path, "--only", "kernels", tmp_path / "out"
    done = launch(*flags, program=(script,), page=True, core_each=True)
    assert done.returncode == 1
    assert "by the wheel" in (tmp_path / "out" / "kernels.log").read_text()
    summary = (tmp_path / "out" / "summary.txt").read_text()
    assert "FAILED: every test was skipped" in summary
    assert re.search("PyTorch's speed +> 5 +- +not measured", summary)
