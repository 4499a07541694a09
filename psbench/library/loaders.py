"""A PyTorch DataLoader, of which a worker loads only its own batches."""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from psbench.library.dealing import Part
from psbench.tables.keys import even_slices


class Loader:
    """Its batches are lists of rows until they are `loaded`."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._torch = loader, sys.modules["torch"]
        self._kind = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._seed = 0
        within = getattr(loader.batch_sampler, "sampler", None)
        owners = loader, loader.sampler, loader.batch_sampler, within
        found = (getattr(owner, "generator", None) for owner in owners)
        self.generators = list(
            {id(g): g for g in found if type(g) is self._torch.Generator}.values()
        )

    @classmethod
    def of(cls, batches: object) -> "Loader | None":
        """None for anything else, and for a loader that does not go by numbers of rows."""
        data: Any = sys.modules.get("torch.utils.data")
        if data and getattr(type(batches), "__iter__", None) is data.DataLoader.__iter__:
            return None if isinstance(batches.dataset, data.IterableDataset) else cls(batches)  # type: ignore[attr-defined]
        return None

    def __iter__(self) -> Iterator[Any]:
        # The loader itself draws this first, so the order is that of one process.
        seed = self._torch.empty((), dtype=self._torch.int64)
        self._seed = int(seed.random_(generator=self._loader.generator))
        return iter(getattr(self._loader, self._kind))

    def identity(self) -> list[Any]:
        """What tells a data set that was split or shuffled in another way."""
        rows, found = self._loader.dataset, []
        while isinstance(rows, self._torch.utils.data.Subset):
            found.append(rows.indices)
            rows = rows.dataset
        if isinstance(rows, self._torch.utils.data.TensorDataset):
            return [*found, len(rows), [own[:: len(own) // 16 + 1] for own in rows.tensors]]
        return [
            *found,
            rows if isinstance(rows, list) else len(rows) if hasattr(rows, "__len__") else 0,
        ]

    def weighed(self, parts: Iterator[Part], workers: int, recut: bool) -> Iterator[Part]:
        """For synchronous workers. If `recut`, all get some of the last step's rows."""
        if self._kind == "sampler":
            yield from parts
            return
        sampler, before = self._loader.batch_sampler, [1] * workers
        recut = recut and type(sampler) is self._torch.utils.data.BatchSampler
        while step := list(islice(parts, workers)):
            rows = list(chain.from_iterable(part.batch for part in step))
            if recut and len(rows) < workers * sampler.batch_size:
                cuts = even_slices(len(rows), min(workers, len(rows)))
                step = [Part(step[0].number + n, rows[cut]) for n, cut in enumerate(cuts)]
            sizes = [len(part.batch) for part in step]
            weights = [1] * workers if sizes == sizes[:1] * workers else sizes
            for part, weight in zip(step, weights, strict=False):
                yield part._replace(weight=weight, reweighs=weights != before)
            before = weights

    def loaded(self, parts: Iterable[Part], index: int) -> Iterator[Part]:
        asked = deque[Part]()

        def rows() -> Iterator[Any]:
            for part in parts:
                asked.append(part)
                yield part.batch

        own, generator = copy.copy(self._loader), self._torch.Generator()
        generator.manual_seed(self._seed + index)  # for its processes
        vars(own).update({self._kind: rows()}, generator=generator, in_order=True, _iterator=None)
        for batch in own:
            yield asked.popleft()._replace(batch=batch)
