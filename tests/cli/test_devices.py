"""The GPU flags and `doctor`, from the command line."""

import importlib.util
import re
import zipfile
from pathlib import Path

import pytest

from helpers import launch, strict_json, the_message, write_table
from psbench.cluster.devices import gpu_for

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
    assert re.search("PyTorch's speed +> 3 +- +not measured", summary)
