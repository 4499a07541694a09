"""A PyTorch model and its optimizers, tied to a strategy.

The wrapper, the benchmark, `train` and `infer` all go through this.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from psbench.runtime.bundles import Bundle, Tensor, bundled
from psbench.runtime.placement import Placement
from psbench.strategies.base import Strategy
from psbench.tables.spec import TableSpec
from psbench.torch.dense import Bound
from psbench.torch.describing import Description
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.graph import Embedding
from psbench.torch.lookups import Lookups
from psbench.torch.rules import ELEMENTWISE, Groups, OwnOptimizer, to_numpy
from psbench.torch.watching import Watcher
from psbench_kernels import Array

BUNDLE_VALUES = 2**20  # enough to hide a message's cost, and few enough to leave early
_STEPS_WITHOUT_OVERLAP = 100  # after gradients were sent too early


class Link:
    """It changes nothing in the model until `attach`."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        description: Description,
        placement: Placement,
        *,
        keys: Callable[..., Any] | None = None,
        passes: int = 1,
        on_change: Callable[[str], None] = lambda name: None,
    ) -> None:
        """`on_change` hears of a gradient that was changed as the workers' mean cannot be."""
        self.model, self.description, self.samples = model, description, 1
        self._passes, self._on_change = passes, on_change
        self._backend = placement.backend
        self._facts = facts = description["parameters"]
        live = [group for optimizer in optimizers for group in optimizer.param_groups]
        described = description["groups"]
        self.groups = Groups(
            [optimizers[number] for number, _ in described],
            live if len(live) == len(described) else [group for _, group in described],
        )
        self._racy = placement.kind.racy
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
        self.lookups = Lookups(embeddings, keys)
        self.bounds: list[Bound] = []
        self.watchers: list[Watcher] = []
        self._hooks: list[Any] = []
        self._sent: list[Bound] = []  # pushed before the step, for so many samples
        self._sent_samples = self._steps_to_overlap = 0
        self._overlap = False

    def initial_weights(self) -> dict[str, Array]:
        dense = (tensor.name for bundle in self.bundles for tensor in bundle.tensors)
        weights = {name: to_numpy(self.trained[name]) for name in dense}
        return {bundle.name: bundle.packed(weights) for bundle in self.bundles}

    def attach(self, strategy: Strategy) -> None:
        self._overlap = strategy.overlap
        self.lookups.attach(strategy)
        self.bounds = self.bounds or [Bound(b, self.trained, self._backend) for b in self.bundles]
        for bound in self.bounds:
            for place, parameter in enumerate(bound.parameters):
                if parameter.requires_grad:
                    hook = partial(self._arrived, bound, place)
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        by_name = {embedding.name: embedding for embedding in self.lookups.embeddings}
        for name, embedding in by_name.items():
            embedding.whole, sparse = False, self._facts[name].get("sparse", True)
            self.watchers.append(Watcher(embedding, self.lookups, sparse))
        for name, module in self.model.named_modules():
            if isinstance(module, EmbeddingBag):
                module._table = self.lookups, by_name[f"{name}.rows".lstrip(".")]
        if by_name:
            before = BeforeCall(self.lookups)
            self._hooks.append(self.model.register_forward_pre_hook(before, with_kwargs=True))

    def detach(self) -> None:
        """The model is an ordinary one again, but its embeddings' rows are out of date."""
        self.lookups.attach(None)
        while self._hooks:
            self._hooks.pop().remove()
        while self.watchers:
            self.watchers.pop().remove()
        for bound in self.bounds:
            bound.detach()
        for module in self.model.modules():
            if isinstance(module, EmbeddingBag):
                module._table = None
        self._sent = []

    def point_at(self, dense: Mapping[str, Array], watch: bool) -> None:
        for bound in self.bounds:
            bound.point_at(dense[bound.name], watch)

    def push(self, scale: float = 1.0) -> None:
        """Hand the strategy all of the model's gradient, times `scale`."""
        strategy, caught_up = self.lookups.strategy, {}
        for bound in self.bounds:
            caught_up[bound], changed = bound.catch_up(self._on_change)
            if bound in self._sent and (
                changed or scale != 1 or self.samples != self._sent_samples
            ):
                self.withdraw()
        grads = {}
        for bound, used in caught_up.items():
            if bound not in self._sent and (any(used) or self._racy):
                grads[bound.name] = bound.flagged(used if self.groups.groups else [])
                if scale != 1:
                    grads[bound.name] *= scale
        strategy.push(grads, None, self.samples)
        gradients = {w.embedding: w.for_step(self._on_change) for w in self.watchers}
        self.lookups.push({e: own for e, own in gradients.items() if own}, self.samples, scale)
        self._sent, self._steps_to_overlap = [], self._steps_to_overlap - 1

    def withdraw(self) -> None:
        if self._sent:
            self.lookups.strategy.withdraw()
            self._sent, self._steps_to_overlap = [], _STEPS_WITHOUT_OVERLAP

    def outdate(self, release: bool = True) -> None:
        """The tables have changed, or are about to. A pull must stay open until its step ends."""
        if release:
            self.lookups.release()
        for embedding in self.lookups.embeddings:
            embedding.whole = False

    def zero_grad(self) -> None:
        self.withdraw()
        for parameter in self.trained.values():
            parameter.grad = None
        for bound in self.bounds:
            bound.passes = [0] * len(bound.passes)

    def _arrived(self, bound: Bound, place: int, _: torch.Tensor) -> None:
        """A bundle leaves as soon as it seems whole. The step finds out whether it was."""
        if bound in self._sent:
            self.withdraw()
        bound.take(place)
        if not (self._overlap and self.samples) or self._steps_to_overlap > 0:
            return
        for ready in self.bounds[len(self._sent) :]:  # in order, as on every other worker
            if min(ready.passes) < self._passes:
                return
            flags = [True] * len(ready.passes) if self.groups.groups else []
            with self.lookups.strategy.meter.during("push"):  # the backward pass goes on after it
                self.lookups.strategy.push({ready.name: ready.flagged(flags)}, None, self.samples)
            self._sent.append(ready)
            self._sent_samples = self.samples

    def _dense_tables(self, placement: Placement) -> tuple[list[Bundle], list[TableSpec]]:
        groups, servers = self.groups, len(placement.team.roles.servers)
        facts = self._facts
        group_of = {name: own["group"] for name, own in facts.items() if own["as"] == "dense"}
        tensors = [
            Tensor(name, facts[name]["shape"], facts[name]["dtype"], self._racy and group)
            for name, group in reversed(group_of.items())  # as the backward pass goes
        ]
        if not groups.groups:
            bundles = bundled(tensors, 1, BUNDLE_VALUES)
            return bundles, [bundle.plain_spec() for bundle in bundles]
        kinds = [type(optimizer) for optimizer in groups.optimizers]
        if not all(kind.__module__.startswith("torch.optim") for kind in kinds):
            bundles = bundled(tensors, 1)  # another package's may look at all parameters at once
        elif servers > 1 and not placement.kind.uses_collectives:
            large = (tensor.name for tensor in tensors if tensor.size >= BUNDLE_VALUES)
            cut = {name for name in large if kinds[group_of[name]] in ELEMENTWISE}
            bundles = bundled(tensors, servers, BUNDLE_VALUES, cut)
        else:
            bundles = bundled(tensors, 1, BUNDLE_VALUES)
        if not self._racy:
            own = partial(OwnOptimizer, groups, group_of, self._backend)
            return bundles, [bundle.spec(own) for bundle in bundles]
        firsts = (bundle.tensors[0].name for bundle in bundles)  # their state must be shared memory
        rules = (groups.built_in(group_of[name], name) for name in firsts)
        return bundles, [bundle.spec(rule) for bundle, rule in zip(bundles, rules, strict=True)]

    def _sparse_tables(self) -> list[TableSpec]:
        """Embeddings of one width and group share a table, unless each counts its own steps."""
        tables: dict[Any, TableSpec] = {}
        for name, own in self._facts.items():
            if own["as"] == "dense":
                continue
            (rows, width), rule = own["shape"], TableSpec.optimizer
            if self.groups.groups:
                rule = self.groups.built_in(own["group"], name)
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
