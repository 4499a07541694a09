"""The optimizer wrapper."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from psbench.errors import InputError
from psbench.library.state import State
from psbench.library.tables import Bundle, bundled
from psbench.library.worker import Item, Worker, checked_samples, placed
from psbench.runtime.placement import Placement
from psbench.strategies.base import Strategy
from psbench.tables.spec import TableSpec
from psbench.torch.embeddings import MirroredTable
from psbench.torch.parameters import Bound, Overlap, split, tensor
from psbench.torch.rules import (
    Groups,
    Hyperparameters,
    OwnOptimizer,
    States,
    Untrained,
    rows_of,
    slots_of,
    states_of,
)
from psbench_kernels import Array

_BUNDLE_VALUES = 2**20  # enough to hide a message's cost, and few enough to leave early


class DistributedOptimizer(Worker, torch.optim.Optimizer):
    """Trains `model` under a strategy, with one torch.optim optimizer or several.

    After `step`, the model has the updated weights. `state_dict` and `load_state_dict` reach the
    servers, so every worker must call them, and the model's `load_state_dict` too.
    """

    samples = 1  # what this worker's gradient is the mean of; set it before `backward`

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: torch.nn.Module,
        *,
        strategy: str | type[Strategy] = "allreduce",
        clip_norm: float | None = None,
        backward_passes_per_step: int = 1,
        overlap: bool = True,
        comm: object = None,
        **options: Any,
    ) -> None:
        placement, self._model = placed(strategy, comm, options), model
        self._originals = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._groups = groups = Groups(self._originals)
        placement.cluster.everyone.together(self._find_parameters)
        placement.cluster.everyone.require_same(
            self._facts() | {"clip_norm": clip_norm, "overlap": overlap}
        )
        bundles, tables = self._tables_for(placement)
        weights = {name: parameter.detach().numpy() for name, parameter in self._dense.items()}
        first = placement.is_first_worker
        job = placement.job(
            tables,
            {bundle.name: bundle.packed(weights) for bundle in bundles if first},
            hyperparameters=len(groups.hyperparameters()),
            clip_norm=clip_norm,
            overlap=overlap and len(bundles) > 0,
        )
        del weights
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(placement.team.threads)
        self._join(placement, bundles, job)

        # As Optimizer's constructor would, but with the very groups that schedulers change.
        self.param_groups, self.defaults = groups.groups, self._originals[0].defaults
        self.state = defaultdict(dict)
        self._bounds = [Bound(bundle, self._dense) for bundle in bundles]
        watched = self._bounds if job.overlap else []
        self._overlap = Overlap(watched, backward_passes_per_step, self._push_early)
        self._untrained = Untrained(model, self._trained)
        self.register("torch.untrained", self._untrained)
        self.register("torch.groups", Hyperparameters(groups.groups))
        self._hooks = [  # a deep copy of the model keeps them, but is not the one being trained
            model.register_state_dict_pre_hook(
                lambda m, *_: self._fill_caches() if m is model else None
            ),
            model.register_load_state_dict_post_hook(
                lambda m, *_: self._put_model() if m is model else None
            ),
        ]
        self._put("DistributedOptimizer", self._first_state())
        self._share_untrained()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise InputError(f"{name} was frozen when it was wrapped. Use lr 0 in its place.")
        sent = self._overlap.end_step()
        if sent and self.samples != self._samples_sent:
            raise InputError(
                "samples changed after gradients had been sent. Set it before backward."
            )
        grads = {b.name: b.packed_grads() for b in self._bounds if b.name not in sent}
        for table in self._tables.values():
            table.push(checked_samples(self.samples))
        self._step(grads, self.samples, self._groups.hyperparameters())
        for original in self._originals:  # or their schedulers would warn
            vars(original)["_opt_called"] = True
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._require_nothing_sent("zero_grad")
        self._overlap.end_step()
        for original in self._originals:
            original.zero_grad(set_to_none)
        for table in self._tables.values():
            table.pending.clear()

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """As Worker's, in eval mode, without gradients, and with the first worker's buffers."""
        self._meet("validate")
        self._share_untrained()
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            with torch.no_grad():
                return super().validate(batches, score)
        finally:
            for module, training in modes.items():
                module.training = training

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with the servers' state. Several optimizers' groups follow each other."""
        slots = self._slots("state_dict") if self._open else self._slots_of_originals()
        numbers = {parameter: number for number, parameter in enumerate(self._groups.number)}
        return {
            "state": {numbers[self._trained[name]]: own for name, own in slots.items()},
            "param_groups": [
                group | {"params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        if [len(g["params"]) for g in saved] != [len(g["params"]) for g in self.param_groups]:
            raise InputError("the state dict has other parameter groups than this optimizer.")
        numbers = dict(
            zip(self._groups.number, (n for g in saved for n in g["params"]), strict=True)
        )
        slots = {n: state_dict["state"].get(numbers[p], {}) for n, p in self._trained.items()}
        self._put("load_state_dict", states_of(slots, self._mirrors, self._sparse))
        Hyperparameters(self.param_groups).load_state_dict(saved)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InputError("add_param_group cannot follow DistributedOptimizer: call it before.")

    def _find_parameters(self) -> None:
        known = set(self._model.parameters())
        for original in self._originals:
            if isinstance(original, torch.optim.LBFGS):
                raise InputError("LBFGS needs many passes for one step. Choose another optimizer.")
        if not known >= self._groups.number.keys():
            raise InputError("the optimizer has a parameter that the model has not. Add it there.")
        trained = {parameter for parameter in self._groups.number if parameter.requires_grad}
        self._dense, self._tables = split(self._model, trained)
        self._lookups = self._tables.values()
        self._mirrors = [t for t in self._tables.values() if isinstance(t, MirroredTable)]
        named = [(n, p) for n, p in self._model.named_parameters() if p in self._groups.number]
        self._trained = {name: parameter for name, parameter in named if parameter in trained}
        self._frozen = {name: parameter for name, parameter in named if parameter not in trained}

    def _facts(self) -> dict[str, object]:
        facts: dict[str, object] = {}
        for name, own in (*self._model.named_parameters(), *self._model.named_buffers()):
            facts[name] = f"{tuple(own.shape)} {own.dtype}"
            if name in self._trained:
                number = self._groups.number[own]
                rows = f" in rows of {self._tables[name].width}" if name in self._tables else ""
                kind = type(self._groups.optimizers[number]).__name__
                facts[name] = f"{facts[name]}{rows} under {kind} (group {number})"
        return facts

    def _tables_for(self, placement: Placement) -> tuple[list[Bundle], list[TableSpec]]:
        groups, built_in = self._groups, placement.kind.racy  # its state must be shared memory
        tensors = [
            tensor(name, parameter, groups.number[parameter] if built_in else None)
            for name, parameter in reversed(self._dense.items())  # as the backward pass goes
        ]
        # Another package's optimizer may look at all its parameters at once.
        if all(type(o).__module__.startswith("torch.optim") for o in self._originals):
            bundles = bundled(tensors, len(placement.team.roles.servers), _BUNDLE_VALUES)
        else:
            bundles = bundled(tensors, 1, math.inf)

        def rule(name: str) -> Any:
            return groups.built_in(groups.number[self._trained[name]], name)

        own = partial(OwnOptimizer, groups, self._dense)
        tables = [b.spec(rule(b.tensors[0].name) if built_in else own) for b in bundles]
        for table in self._mirrors:
            if rule(table.name).name == "momentum":
                raise InputError(
                    f"momentum would move rows of {table.name} that a step did not touch. Give it "
                    "a group with momentum=0, or make it with sparse=False."
                )
        return bundles, tables + [table.spec(rule(name)) for name, table in self._tables.items()]

    def _first_state(self) -> Iterator[State]:
        """The first worker's sparse weights, and any state that its optimizers already had."""
        for table in self._mirrors:
            yield from rows_of(table, table.parameter)
        yield from states_of(self._slots_of_originals(), self._mirrors, self._sparse)
        for original in self._originals:
            original.state.clear()

    def _slots_of_originals(self) -> States:
        state = {p: own for original in self._originals for p, own in original.state.items()}
        return {name: state[p] for name, p in self._trained.items() if p in state}

    def _slots(self, call: str) -> States:
        return slots_of(self._get(call, [t.name for t in self._mirrors]), self._sparse)

    def _put_model(self) -> None:
        weights = {
            name: parameter.detach().numpy().copy() for name, parameter in self._dense.items()
        }
        rows = (state for table in self._mirrors for state in rows_of(table, table.parameter))
        self._put("the model's load_state_dict", chain([{"weights": weights}], rows))

    def _share_untrained(self) -> None:
        self._untrained.load_state_dict(self._from_first(self._untrained.state_dict()))

    def _fill_caches(self) -> None:
        for table in self._mirrors:
            table.fill()

    def _push_early(self, name: str, grads: Array) -> bool:
        self._samples_sent = checked_samples(self.samples)
        if self.samples:
            self._strategy.push({name: grads}, None, self._samples_sent)
        return self.samples > 0

    def _require_nothing_sent(self, call: str) -> None:
        if self._overlap.sent:
            raise InputError(
                f"{call}() came between backward() and step(), when gradients had been sent. "
                "Call step() first, or pass overlap=False."
            )

    def _meet(self, call: str) -> None:
        self._require_nothing_sent(call)
        super()._meet(call)

    def _refresh(self, train: bool = True) -> None:
        dense = self._pull_dense(train)
        for bound in self._bounds:
            bound.point_at(dense[bound.name])

    def _keep(self) -> None:
        for name, own in self._slots("close").items():
            parameter = self._trained[name]
            self._groups.optimizers[self._groups.number[parameter]].state[parameter] = own
        self._share_untrained()
        self._refresh(train=False)
        self._fill_caches()
        self._overlap.remove()
        for hook in self._hooks:
            hook.remove()
        for table in self._tables.values():
            table.unhook()
        torch.set_num_threads(self._threads_before)

    def _detach(self) -> None:
        for bound in self._bounds:
            bound.detach()

    def _shed(self) -> None:
        for original in self._originals:
            original.state.clear()
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
