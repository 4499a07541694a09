import re
from pathlib import Path

import numpy as np
import pytest

from psbench import machine
from psbench.errors import PsbenchError
from psbench.tables.dense import DenseTable
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
LIMIT_BYTES = 200 * 10**6


def resident_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmRSS:")[1].split()[0])


@pytest.fixture
def limited(backend, monkeypatch):
    """The process may take `LIMIT_BYTES` more than it has now."""
    fill(SparseTable(TableSpec(name="warm", sparse=True, width=2), backend), batches=1)
    limit = resident_bytes() + LIMIT_BYTES
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: limit - resident_bytes())
    return limit


def fill(table, batches):
    numbers = np.empty(8192, np.int64)
    for start in range(0, batches * len(numbers), len(numbers)):
        table.find_or_insert(np.arange(start, start + len(numbers), dtype=np.uint64), numbers)


@pytest.mark.parametrize("width", [1, 256], ids=["mostly index", "mostly rows"])
def test_a_sparse_table_is_refused_before_it_passes_the_limit(backend, limited, width):
    table = SparseTable(TableSpec(name="items", sparse=True, width=width), backend)
    with pytest.raises(PsbenchError, match=r"table 'items' needs .*--width") as refusal:
        fill(table, batches=LIMIT_BYTES // (8192 * (4 * width + 16)))
    needed_mb, limit_mb = map(int, re.findall(r"(\d+) MB", str(refusal.value)))
    assert needed_mb >= limit_mb
    assert resident_bytes() < limited
    assert len(table) * (4 * width + 16) > LIMIT_BYTES / 20


def test_a_dense_table_is_refused_with_its_size(backend, limited):
    DenseTable(TableSpec(name="fits", sparse=False, width=5 * 10**6), backend)
    with pytest.raises(PsbenchError, match="table 'dense' needs 400 MB"):
        DenseTable(TableSpec(name="dense", sparse=False, width=10**8), backend)


def test_free_memory_leaves_out_what_is_in_use():
    assert 0 < machine.free_memory_bytes() < machine.memory_bytes()
