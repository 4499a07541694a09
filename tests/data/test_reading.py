"""The readers in the user's own loop, and ids for tables of a fixed size."""

import numpy as np
import pytest

import psbench


def written(folder, seed, most):
    """Each row's label, and its values in two slots."""
    rng = np.random.default_rng(seed)
    rows = [
        (n % 2, [rng.integers(30, size=rng.integers(1, most + 1)) for _ in "ab"]) for n in range(50)
    ]
    lines = (
        " ".join(
            [f"label:{y}", *(f"{s}:{v}" for s, bag in zip("ab", bags, strict=True) for v in bag)]
        )
        for y, bags in rows
    )
    (folder / "rows.txt").write_text("\n".join(lines))
    return psbench.Data(folder / "rows.txt", cache_dir=folder / "cache")


@pytest.mark.parametrize(("seed", "most"), [(0, 1), (1, 1), (2, 3), (3, 3)])
def test_each_training_key_has_an_id_of_its_own_and_others_have_zero(tmp_path, seed, most):
    data = written(tmp_path, seed, most)
    assert next(data.batches(4)).ids is None
    sizes, known = data.shape.vocabulary_sizes, [{}, {}]
    assert data.shape.bag_size == most
    for part in ("train", "test"):
        for rows in data.batches(7, part):
            assert rows.ids.shape == (len(rows.labels), 2, *[most] * (most > 1))
            starts = np.arange(len(rows.keys)) if rows.offsets is None else rows.offsets
            bags = zip(np.split(rows.keys, starts[1:]), rows.ids.reshape(-1, most), strict=True)
            for bag, (keys, ids) in enumerate(bags):
                own = known[bag % 2]
                if part == "train":
                    own |= {k: own.get(k, id_) for k, id_ in zip(keys, ids, strict=False)}
                assert ids.tolist() == [own.get(k, 0) for k in keys] + [0] * (most - len(keys))
    assert [sorted(own.values()) for own in known] == [list(range(1, size)) for size in sizes]


def test_workers_share_the_batches_and_wrong_options_are_named(tmp_path):
    data = written(tmp_path, 0, 1)
    shares = [[len(rows.labels) for rows in data.batches(9, "train", n, 2)] for n in (0, 1)]
    assert shares == [[9, 9, 4], [9, 9]]
    with pytest.raises(psbench.InputError, match="Did you mean label"):
        psbench.Data(tmp_path / "rows.txt", lable="y")
