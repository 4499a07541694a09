"""A PyTorch model and its optimizers, tied to a strategy.

The wrapper, the benchmark, `train` and `infer` all go through this.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from psbench.errors import InputError
from psbench.runtime.bundles import Bundle, Tensor, bundled
from psbench.runtime.placement import Placement
from psbench.strategies.base import Strategy
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.torch.dense import Bound
from psbench.torch.describing import Description
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.graph import Embedding
from psbench.torch.lookups import Lookups
from psbench.torch.meetings import Meetings
from psbench.torch.row_gradients import RowGradient, gather
from psbench.torch.rules import Groups, OwnOptimizer, to_numpy
from psbench.torch.states import Hyperparameters
from psbench.torch.watching import Watcher
from psbench.torch.whole_batch import (
    WholeBatchForward,
    batch_norms,
    mean_for_hooks,
    on_accumulated,
    sum_for,
)
from psbench_kernels import Array

BUNDLE_VALUES = 2**20  # enough to hide a message's cost, and few enough to leave early


class Listener:
    """What a link tells of the gradients. This one is for a worker that keeps them to itself."""

    may_send = True  # whether the backward pass that is running is the last before they travel
    passes = 0

    def in_backward(self) -> None:
        self.passes += 1

    def before_reading(self) -> None:
        """An embedding's `.grad` is read."""

    def gather(self, gradients: Sequence[RowGradient]) -> None:
        if any(own.embedding.pending for own in gradients):
            gather(gradients)


class Link:
    """It changes nothing in the model until `attach`."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        description: Description,
        placement: Placement,
        keys: Callable[..., Any] | None = None,
    ) -> None:
        self.model, self.description, self.samples = model, description, 1
        self.local, self._backend = description["local"], placement.backend
        self._facts = facts = description["parameters"]
        self._live = Hyperparameters(optimizers).groups
        self.group_count, described = len(self._live()), description["groups"]
        self.groups = Groups(
            [optimizers[number] for number, _ in described],
            self._live() or [group for _, group in described],
            description["places"],
        )
        self._racy, self._flagged = placement.kind.racy, self.local or bool(described)
        self.bundles, dense = self._dense_tables(placement)
        self.tables = dense + self._sparse_tables()
        named = dict(model.named_parameters())
        self.trained = {name: named[name] for name in facts if name in named}
        embeddings = [
            Embedding(
                name=name,
                parameter=named[name],
                table=t.name,
                place=place,
                rows=rows,
                width=t.width,
            )
            for t in self.tables[len(dense) :]
            for place, (name, rows) in enumerate(t.members or [(t.name, None)])
            if name in named
        ]
        self.lookups, self.listener = Lookups(embeddings, keys), Listener()
        self.lookups.on_backward = lambda: self.listener.in_backward()
        self._sparse_grads = {name for name, own in facts.items() if own.get("sparse")}
        self.bounds: list[Bound] = []
        self.watchers: list[Watcher] = []
        self.rows: list[RowGradient] = []
        self.shows_rows = True
        self._hooks: list[Any] = []
        self._sent = 0  # how many bundles have left early
        # That needs a backward pass to have shown that each gradient arrives only once.
        self._overlap = self._arrive_once = False

    @property
    def job_options(self) -> dict[str, Any]:
        return {"hyperparameters": len(self.description["places"]), "partial_steps": self.local}

    def hyperparameters(self, lr_factor: float = 1.0) -> tuple[float, ...]:
        self.groups.groups = self._live()  # loading a state dict replaces them
        return self.groups.hyperparameters(lr_factor)

    def initial_weights(self) -> dict[str, Array]:
        if self.local:
            return {bundle.name: bundle.zeros() for bundle in self.bundles}
        dense = (tensor.name for bundle in self.bundles for tensor in bundle.tensors)
        weights = {name: to_numpy(self.trained[name]) for name in dense}
        return {bundle.name: bundle.packed(weights) for bundle in self.bundles}

    def attach(self, strategy: Strategy, together: bool) -> Meetings | None:
        """Workers that are `together` make one batch of theirs, and get meetings for that."""
        self._overlap = strategy.overlap and (strategy.workers.size > 1 or not self.local)
        self.lookups.attach(strategy)
        self.bounds = self.bounds or [Bound(b, self.trained, self._backend) for b in self.bundles]
        for bound in self.bounds:
            for place, parameter in enumerate(bound.parameters):
                self._hooks.append(on_accumulated(parameter, self._arrived, bound, place))
        meetings = self._meetings(strategy) if together else None
        by_name = {embedding.name: embedding for embedding in self.lookups.embeddings}
        for name, embedding in by_name.items():
            embedding.whole, sparse = False, self._facts[name].get("sparse", True)
            self.rows.append(
                RowGradient(embedding, sparse, lambda: self.listener.gather(self.rows))
            )
            self.watchers.append(Watcher(self.rows[-1], self.lookups, self._is_shown))
        for name, module in self.model.named_modules():
            if isinstance(module, EmbeddingBag):
                module._table = self.lookups, by_name[f"{name}.rows".lstrip(".")]
        if by_name:
            before = BeforeCall(self.lookups)
            self._hooks.append(self.model.register_forward_pre_hook(before, with_kwargs=True))
        return meetings

    def detach(self) -> None:
        """The model is an ordinary one again, but its embeddings' rows are out of date."""
        self.lookups.attach(None)
        while self.watchers:
            self.watchers.pop().remove()
        while self._hooks:
            self._hooks.pop().remove()
        for bound in self.bounds:
            bound.detach()
        for module in self.model.modules():
            if isinstance(module, EmbeddingBag):
                module._table = None
        self.rows, self.listener = [], Listener()

    def listen_to(self, parameter: torch.Tensor) -> None:
        """One that is in no table."""
        self._hooks.append(on_accumulated(parameter, lambda _: self.listener.in_backward()))

    def point_at(self, dense: Mapping[str, Array], watch: bool) -> None:
        for bound in () if self.local else self.bounds:
            bound.point_at(dense[bound.name], watch)

    def push_dense(self, samples: int) -> None:
        """Hand the strategy the gradients that have not left early."""
        rest = self.bounds[self._sent :] if samples else []
        grads = {
            bound.name: bound.packed(self._flagged)
            for bound in rest
            if self.local or self._racy or any(bound.used())
        }
        self.lookups.strategy.push(grads, None, samples)
        self._sent = 0
        for bound in self.bounds:
            self._arrive_once |= bool(bound.arrived)
            bound.arrived.clear()

    def take_mean(self, dense: Mapping[str, Array], counted: bool) -> None:
        for bound in self.bounds:
            bound.take_mean(dense[bound.name], counted, self._sparse_grads)

    def push_rows(self, samples: int, scale: float = 1.0, share: slice = slice(None)) -> None:
        """`share` is this worker's of the rows that all have. An EmbeddingBag's gradient goes."""
        parts = {own.embedding: own.parts(share) for own in self.rows} if samples else {}
        self.lookups.strategy.push({}, None, samples)
        self.lookups.push({e: own for e, own in parts.items() if own}, samples, scale)
        for own in self.rows:
            if own.embedding.rows is None:
                own.clear()

    def outdate(self, release: bool = True) -> None:
        """The tables have changed, or are about to. A pull must stay open until its step ends."""
        if release:
            self.lookups.release()
        for embedding in self.lookups.embeddings:
            embedding.whole = False

    def _is_shown(self) -> bool:
        self.listener.before_reading()
        return self.shows_rows

    def _meetings(self, strategy: Strategy) -> Meetings:
        norms, trained = batch_norms(self.model), self.trained
        subjects = ["the closure", *norms, *(f"the gradient hook of {name}" for name in trained)]
        meetings = Meetings(strategy, subjects, 2 + len(self.lookups.embeddings))
        sums = (sum_for(meetings, n, lambda: self.samples) for n in range(1, len(subjects)))
        self._hooks += [WholeBatchForward(module, next(sums)) for module in norms.values()]
        self._hooks += [mean_for_hooks(parameter, next(sums)) for parameter in trained.values()]
        return meetings

    def _arrived(self, bound: Bound, place: int, _: torch.Tensor) -> None:
        """A bundle leaves as soon as it is whole, in order, as on every other worker."""
        self.listener.in_backward()
        if not (self._overlap and self.samples and self.listener.may_send):
            return
        if place in bound.arrived:  # as when a backward pass runs within another
            if bound in self.bounds[: self._sent]:
                raise InputError(
                    f"{bound.names[place]} got a second gradient in one backward pass, after the "
                    "first had left. Pass overlap=False, or checkpoint with use_reentrant=False."
                )
            self._overlap = False
        bound.arrived.add(place)
        for ready in self.bounds[self._sent :] if self._overlap and self._arrive_once else ():
            # Nothing is left to overlap with the last.
            if len(ready.arrived) < len(ready.names) or ready is self.bounds[-1]:
                return
            with self.lookups.strategy.meter.during("push"):  # the backward pass goes on after it
                grads = {ready.name: ready.packed(self._flagged)}
                self.lookups.strategy.push(grads, None, self.samples)
            self._sent += 1

    def _dense_tables(self, placement: Placement) -> tuple[list[Bundle], list[TableSpec]]:
        facts, described = self._facts, self.description["groups"]
        group_of = {name: own["group"] for name, own in facts.items() if own["as"] == "dense"}
        tensors = [
            Tensor(name, facts[name]["shape"], facts[name]["dtype"], self._racy and group)
            for name, group in reversed(group_of.items())  # as the backward pass goes
        ]
        if not described:
            bundles = bundled(tensors, 1, BUNDLE_VALUES)
            return bundles, [b.mean_spec() if self.local else b.plain_spec() for b in bundles]
        splits = [self.description["splits"][number] for number, _ in described]
        large = (tensor.name for tensor in tensors if tensor.size >= BUNDLE_VALUES)
        servers = len(placement.team.roles.servers)
        cut = {name for name in large if servers > 1 and splits[group_of[name]] == "values"}
        if "all" in splits:
            bundles = bundled(tensors, 1)
        else:
            bundles = bundled(tensors, servers, BUNDLE_VALUES, cut)
        if self._racy:  # their state must be shared memory
            return bundles, [b.spec(self._rule(b.tensors[0].name)) for b in bundles]
        own = partial(OwnOptimizer, self.groups, group_of, self._backend)
        return bundles, [bundle.spec(own) for bundle in bundles]

    def _rule(self, name: str) -> Optimizer:
        if "rule" not in (own := self._facts[name]):
            return TableSpec.optimizer
        place = self.description["places"].index((own["group"], "lr", None))
        return replace(Optimizer(**own["rule"]), lr_place=place)

    def _sparse_tables(self) -> list[TableSpec]:
        """Embeddings of one width and group share a table, unless each counts its own steps."""
        tables: dict[Any, TableSpec] = {}
        for name, own in self._facts.items():
            if own["as"] == "dense":
                continue
            (rows, width), rule = own["shape"], self._rule(name)
            rule = replace(rule, counts_own_steps=rule.name == "adam" and not self._racy)
            alone = rows is None or rule.counts_own_steps
            key = name if alone else (width, own["dtype"], own["group"])
            if key not in tables:
                scale, dtype = own.get("init_scale", 0.0), own["dtype"]
                tables[key] = TableSpec(
                    name=name,
                    sparse=True,
                    width=width,
                    dtype=dtype,
                    init_scale=scale,
                    optimizer=rule,
                )
            if rows is not None:
                tables[key] = replace(tables[key], members=(*tables[key].members, (name, rows)))
        return list(tables.values())


class BeforeCall:
    """A hook that does nothing in a copy of the model."""

    def __init__(self, lookups: Lookups | None = None) -> None:
        self._lookups = lookups

    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self._lookups and torch.compiler.is_compiling():
            torch.compiler.disable(self._lookups.before_call)(args, kwargs)
        elif self._lookups:
            self._lookups.before_call(args, kwargs)

    def __reduce__(self) -> Any:
        return BeforeCall, ()
