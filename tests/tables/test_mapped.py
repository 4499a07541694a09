"""A saved table that is looked up in its files gives the rows that a loaded one has."""

from dataclasses import replace

import numpy as np
import pytest

from psbench.checkpoint.folder import SavedTable
from psbench.checkpoint.mapped import MappedTable
from psbench.checkpoint.pieces import INDEX, Writer, shape_of
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench_kernels.hashing import mix, shard_of


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_newest_row_of_any_generation_shard_and_piece(backend, tmp_path, dtype):
    rng, spec = np.random.default_rng(0), TableSpec(name="t", sparse=True, width=3, dtype=dtype)
    keys = np.append(np.arange(3000, dtype="u8"), np.uint64(2**64 - 1))
    expected, files = np.zeros((len(keys), 3), dtype), []
    for generation, (shards, count) in enumerate([(3, 2500), (1, 700), (7, 4)]):
        (folder := tmp_path / str(generation)).mkdir()
        changed = np.append(rng.choice(3000, count, replace=False), 3000)
        expected[changed] = rng.normal(size=(len(changed), 3))
        for shard in range(shards):
            own = changed[shard_of(mix(keys[changed]), np.uint64(shards)) == shard]
            table, writer = SparseTable(spec, backend), Writer(folder, 3000, 0)
            table.restore(keys[own], expected[own])
            writer.add(table, 0, shard, shards, None)
            files += writer.written()[0]["t"]
    index = [piece for piece in files if piece.file.startswith(INDEX)]
    pieces = [piece for piece in files if piece not in index]
    saved = SavedTable(shape=shape_of(table), step=0, shards=7, pieces=pieces, index=index)
    for own, mapped in [(saved, True), (saved, False), (replace(saved, index=index[2:]), True)]:
        np.testing.assert_array_equal(MappedTable(tmp_path, own, mapped).rows(keys), expected)
    assert not MappedTable(tmp_path, replace(saved, pieces=[]), True).rows(keys).any()

    for piece in index:  # whatever a mapped file holds, no key gets another's row
        piece.path(tmp_path).write_bytes(rng.bytes(piece.size_bytes))
    assert not MappedTable(tmp_path, saved, True).rows(keys).any()
