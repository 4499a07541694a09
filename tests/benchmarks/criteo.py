"""Text in the layout of Criteo's."""

import numpy as np

FEW_ROWS = 100_000


def write_criteo(path, rows):
    """Counts with a long tail, Zipfian ids from 10 to 10 million a slot, and empty fields."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(rows // FEW_ROWS):
            columns = [map(str, (rng.random(FEW_ROWS) < 0.25).astype(int).tolist())]
            for at in range(39):
                if at < 13:
                    values, form = rng.lognormal(2, 2, FEW_ROWS).astype(int) - 1, "d"
                else:
                    ids = rng.zipf(1.1, FEW_ROWS) % 10 ** (1 + at % 7)
                    values, form = (ids + at) * 2654435761 % 2**32, "08x"
                values[rng.random(FEW_ROWS) < at % 3 / 10] = -2
                columns.append([format(x, form) if x != -2 else "" for x in values.tolist()])
            file.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    return path
