"""A model's lookups in all its sparse tables: one pull for them all, and one push."""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from psbench.errors import InputError
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.spec import MEMBER_SHIFT
from psbench.torch.graph import AllRows, Bags, Embedding, Gradient, Pool
from psbench.torch.inputs import source_of, tensors_in
from psbench_kernels import Array

Item = TypeVar("Item")
Wanted = list[tuple[Embedding, torch.Tensor]]  # flat int64 ids

_MOST_SEARCHES = 4  # in a row and in vain, for where in the inputs an embedding's ids are


class Opened(NamedTuple):
    """A pull, and where each expected lookup's ids lie among its table's keys."""

    pull: Pull
    parts: dict[Embedding, list[tuple[torch.Tensor, slice]]]


class Lookups:
    """It learns which columns of the model's inputs each embedding is called with, and then
    pulls the rows of all when the model is called. A lookup of other ids pulls by itself."""

    def __init__(self, embeddings: Sequence[Embedding], keys: Callable[..., Any] | None) -> None:
        """`keys` takes the model's arguments, and names each embedding module's ids."""
        self.embeddings, self._declared = embeddings, keys
        self._strategy: Strategy | None = None
        self.on_backward: Callable[[], None] = lambda: None
        self._current: list[Opened] = []
        self._prepared = False  # whether the next call's pull was opened ahead
        self._inputs: list[torch.Tensor] = []
        # Where ids were found, by embedding: which input, and which of its columns, if not all.
        self.sources: dict[str, list[tuple[int, tuple[int, int] | None]]] = defaultdict(list)
        self._searches = Counter[str]()
        # In this call of the model: lookups that were expected, and embeddings with any other.
        self._hits, self._relearning = Counter[Embedding](), set[str]()
        self._sums: dict[str, Buffer] = {}
        # By table: the expected lookups' results that are not yet taken, by where their ids start.
        self._ready: dict[str, dict[int, torch.Tensor]] = {}

    @property
    def strategy(self) -> Strategy:
        if self._strategy is None:
            raise InputError("this training is closed. Do that before close().")
        return self._strategy

    def attach(self, strategy: Strategy | None) -> None:
        self.release()
        self._strategy, self._sums = strategy, {}

    def release(self) -> None:
        while self._current:
            self._current.pop().pull.close()
        self._prepared, self._ready = False, {}

    def open_for(self, args: Any, kwargs: Mapping[str, Any], train: bool) -> Opened:
        """Start the pull for a call of the model with these arguments."""
        if self._declared:
            by_weight = {id(embedding.parameter): embedding for embedding in self.embeddings}
            named = self._declared(*args, **kwargs)
            wanted = [
                (by_weight[id(weight)], ids.reshape(-1).long())
                for module, ids in (named.items() if isinstance(named, Mapping) else named)
                for weight in module.parameters()
                if id(weight) in by_weight
            ]
            return self._open(wanted, train)
        try:
            return self._open(self._expected(tensors_in([args, kwargs])), train)
        except IndexError:  # other inputs than last time
            self.sources.clear()
            return self._open([], train)

    def use(self, opened: Opened) -> None:
        """The next call of the model has this pull."""
        self.release()
        self._current, self._prepared = [opened], True

    def before_call(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        if not self._prepared and (self._declared or self.sources):
            self.use(self.open_for(args, kwargs, torch.is_grad_enabled()))
        self._prepared, self._inputs = False, tensors_in([args, kwargs])
        self._hits.clear()
        self._relearning.clear()

    def pooled(self, embedding: Embedding, bags: Bags, shape: Sequence[int]) -> torch.Tensor:
        """Each bag's sum of rows, as `[*shape, width]`."""
        with torch._C.DisableTorchFunctionSubclass():
            train = torch.is_grad_enabled() and embedding.parameter.requires_grad
            pull, part, ids = self._find(embedding, bags.ids, train)
            if train and embedding.rows and pull is self._current[0].pull:
                rows = (
                    self._all_rows(embedding.table).pop(part.start, None) if ids.numel() else None
                )
                if rows is not None:
                    return rows if len(shape) == 1 else rows.view(*shape, embedding.width)
            found = self, embedding, bags._replace(ids=ids), pull, part, shape
            return Pool.apply(embedding.parameter, found)  # type: ignore[no-untyped-call]

    def _all_rows(self, table: str) -> dict[int, torch.Tensor]:
        """One gather and one node of the graph serve all lookups that were expected in a table."""
        if table not in self._ready:
            pull, parts = self._current[0]
            own = [(e, ids, part) for e in parts if e.table == table for ids, part in parts[e]]
            own = sorted((one for one in own if one[1].numel()), key=lambda one: one[2].start)
            parameters = (embedding.parameter for embedding, *_ in own)
            outs = AllRows.apply((self, pull, own), *parameters)  # type: ignore[no-untyped-call]
            self._ready[table] = {
                part.start: out for (*_, part), out in zip(own, outs, strict=True)
            }
        return self._ready[table]

    def read(self, embedding: Embedding, bags: Bags, pull: Pull, part: slice, out: Any) -> None:
        backend = self.strategy.backend
        values, inverse = pull.wait().rows[embedding.table]
        rows = backend.borrow(out).reshape(-1, 1, embedding.width)
        backend.kernels.pool(values, inverse[part], *self._borrowed(bags), rows)
        embedding.add_start(bags.ids, out)

    def fill(self, embedding: Embedding, out: torch.Tensor) -> None:
        """All rows of an embedding of fixed size."""
        for start in range(0, len(out), step := max(1, 2**22 // embedding.width)):
            ids = torch.arange(start, min(start + step, len(out)), device=out.device)
            with (
                self.strategy.meter.during("pull"),
                closing(self._open([(embedding, ids)], train=False).pull) as pull,
            ):
                self.read(embedding, Bags(ids), pull, slice(None), out[start : start + step])

    def push(
        self, gradients: Mapping[Embedding, list[Gradient]], samples: int, scale: float
    ) -> None:
        by_table: dict[str, list[tuple[Embedding, Gradient]]] = defaultdict(list)
        for embedding, own in gradients.items():
            by_table[embedding.table] += [(embedding, gradient) for gradient in own]
        # A pull serves only if it holds no other rows: Adam moves a row whose gradient is zero.
        anew = [table for table, own in by_table.items() if not _cover_their_pull(table, own)]
        if anew:
            opened = self._open([(e, g.bags.ids) for t in anew for e, g in by_table[t]], train=True)
            self._current.append(opened)
            for table in anew:
                by_table[table] = [
                    (e, g._replace(pull=opened.pull, part=opened.parts[e].pop(0)[1], of_all=None))
                    for e, g in by_table[table]
                ]
        backend = self.strategy.backend
        for table, parts in by_table.items():
            pull = parts[0][1].pull
            assert pull is not None
            values, inverse = pull.wait().rows[table]
            if table not in self._sums:
                self._sums[table] = Buffer(backend, values.dtype)
            sums = self._sums[table].zeros(*values.shape)
            each = [gradient for _, gradient in parts]
            if (of_all := each[0].of_all) is not None and all(g.of_all is of_all for g in each):
                each = [each[0]._replace(grads=of_all, part=slice(None))]
            for bags, grads, _, part, _, weight in each:
                rows = backend.borrow(grads), inverse[part]
                backend.kernels.merge(*rows, *self._borrowed(bags), scale * (weight or 1), sums)
            self.strategy.push({table: sums}, pull, samples)

    def _find(
        self, embedding: Embedding, ids: torch.Tensor, train: bool
    ) -> tuple[Pull, slice, torch.Tensor]:
        """A pull with these ids, their place in it, and its own copy of them."""
        for pull, parts in self._current:
            for expected, part in parts.get(embedding, ()):
                if pull.open and pull.train >= train and torch.equal(expected, ids):
                    self._hits[embedding] += 1
                    return pull, part, expected
        with self.strategy.meter.during("pull"):
            self._learn(embedding, ids)
            for opened in self._current[1:]:  # at most one more for each table, so none pile up
                if opened.pull.keys.keys() == {embedding.table}:
                    opened.pull.close()
            self._current = [opened for opened in self._current if opened.pull.open]
            self._current.append(opened := self._open([(embedding, ids)], train))
            opened.pull.wait()
        [(expected, part)] = opened.parts[embedding]
        return opened.pull, part, expected

    def _open(self, wanted: Wanted, train: bool) -> Opened:
        by_table, keys = defaultdict(list), {}
        parts: dict[Embedding, list[tuple[torch.Tensor, slice]]] = defaultdict(list)
        for embedding, ids in wanted:
            by_table[embedding.table].append((embedding, ids))
        for table, own in by_table.items():
            sizes = [ids.numel() for _, ids in own]
            ids = joined = torch.cat([ids for _, ids in own])
            if own[0][0].rows is not None:
                members = tuple((e.rows, e.place << MEMBER_SHIFT) for e, _ in own)
                limits, places = _for_each_id(members, tuple(sizes), ids.device)
                if (outside := (ids < 0) | (ids >= limits)).any():
                    first = int(outside.int().argmax())
                    embedding = own[bisect_right(list(accumulate(sizes)), first)][0]
                    raise IndexError(
                        f"an index is outside the {embedding.rows} rows of {embedding.name}"
                    )
                joined = ids + places
            keys[table] = self.strategy.backend.borrow(joined).view(np.uint64)
            for (embedding, _), own_ids, part in zip(
                own, ids.split_with_sizes(sizes), slices(sizes), strict=True
            ):
                parts[embedding].append((own_ids, part))
        return Opened(self.strategy.pull(keys, train), parts)

    def _expected(self, inputs: list[torch.Tensor]) -> Wanted:
        @cache
        def ids_at(place: int, columns: tuple[int, int] | None) -> torch.Tensor:
            own = inputs[place] if columns is None else inputs[place].flatten(1)[:, slice(*columns)]
            return own.reshape(-1).long()

        used = (e for e in self.embeddings if not e.whole and e.name in self.sources)
        return [(e, ids_at(*source)) for e in used for source in self.sources[e.name]]

    def _learn(self, embedding: Embedding, ids: torch.Tensor) -> None:
        if self._declared or self._searches[embedding.name] >= _MOST_SEARCHES or len(ids) < 2:
            return
        self._searches[embedding.name] += 1
        if source := source_of(ids, self._inputs):
            if embedding.name not in self._relearning:  # an earlier batch may have misled
                self._relearning.add(embedding.name)
                self.sources[embedding.name] = self.sources[embedding.name][: self._hits[embedding]]
            if source not in self.sources[embedding.name]:
                self.sources[embedding.name].append(source)
            self._searches[embedding.name] = 0

    def _borrowed(self, bags: Bags) -> list[Array | None]:
        return [None if part is None else self.strategy.backend.borrow(part) for part in bags[1:]]


def ahead(
    batches: Iterable[Item], inputs: Callable[[Item], Any], current: Callable[[], Lookups]
) -> Iterator[Item]:
    """The same batches, each with its pull opened as early as the strategy can use."""
    opened: deque[tuple[Item, Lookups, Opened]] = deque()

    def oldest() -> Item:
        batch, lookups, own = opened.popleft()
        lookups.use(own)
        return batch

    try:
        for batch in batches:
            lookups, arguments = current(), inputs(batch)
            arguments = arguments if type(arguments) in (tuple, list) else [arguments]
            opened.append((batch, lookups, lookups.open_for(arguments, {}, train=True)))
            if len(opened) >= lookups.strategy.lookahead:
                yield oldest()
        while opened:
            yield oldest()
    finally:
        for *_, own in opened:
            own.pull.close()


@lru_cache(maxsize=16)
def _for_each_id(
    facts: tuple[tuple[Any, ...], ...], counts: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    columns = torch.tensor(facts, device=device).T.contiguous()
    return columns.repeat_interleave(torch.tensor(counts, device=device), dim=1)


def _cover_their_pull(table: str, own: list[tuple[Embedding, Gradient]]) -> bool:
    pull = own[0][1].pull
    if not (pull and pull.open and all(gradient.pull is pull for _, gradient in own)):
        return False
    parts = {(gradient.part.start, gradient.part.stop) for _, gradient in own}
    return sum(stop - start for start, stop in parts) == len(pull.keys[table])
