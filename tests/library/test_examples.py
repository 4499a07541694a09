"""The examples, run as their headers say."""

import re
from pathlib import Path

import pytest

from helpers import launch, the_message

EXAMPLES = Path(__file__).parents[2] / "examples"
RELEASED = Path(__file__).parents[1] / "released" / "v1" / "examples"


@pytest.mark.parametrize(
    ("example", "strategy", "ranks", "workers"),
    [
        ("torch_dlrm.py", "sharded", 2, 2),
        ("jax_mlp.py", "ps-sync", 2, 1),
        ("spacy_textcat.py", "ps-sync", 3, 2),
    ],
)
def test_an_example_learns(example, strategy, ranks, workers):
    as_released = (EXAMPLES / example).read_text() == (RELEASED / example).read_text()
    if as_released and strategy != "sharded":
        pytest.skip("it is as released, and runs with the release's tests")
    done = launch(strategy, ranks=ranks, program=[EXAMPLES / example])
    assert (done.returncode, done.stderr) == (0, "")
    assert float(re.fullmatch(rf"accuracy (\S+) on {workers} worker\(s\)\n", done.stdout)[1]) > 0.9


def test_an_exception_on_one_worker_ends_all_ranks():
    program = """import numpy, psbench
with psbench.ArrayWorker({"w": numpy.ones(1)}, lr=1, strategy="ps-sync") as worker:
    worker.step({"v" if worker.index else "w": numpy.ones(1)})"""
    done = launch(ranks=3, program=["-c", program])
    assert "rank 1 failed: there is no dense weight 'v'" in the_message(done, 2)
