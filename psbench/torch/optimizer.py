"""The optimizer wrapper."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from psbench.errors import InputError
from psbench.files import require_writable
from psbench.library import encodings
from psbench.library.rendezvous import rendezvous
from psbench.library.worker import Item, Worker, checked_samples
from psbench.runtime.growing import VOCABULARY
from psbench.runtime.state import State
from psbench.runtime.trees import encoded
from psbench.strategies.base import Strategy
from psbench.tables.optimizers import RULES, SKIP
from psbench.torch.blueprint import blueprint_of
from psbench.torch.describing import Description, describe
from psbench.torch.embeddings import TrainedBag
from psbench.torch.link import BeforeCall, Link
from psbench.torch.lookups import ahead
from psbench.torch.rules import to_numpy
from psbench.torch.states import (
    Elsewhere,
    Hyperparameters,
    States,
    Untrained,
    rows_to_put,
    states_of,
    to_put,
)
from psbench.torch.watching import checksum


class DistributedOptimizer(Worker, torch.optim.Optimizer):
    """Trains `model` under a strategy, with one torch.optim optimizer or several.

    After `step`, the model has the updated weights. `state`, `state_dict` and `load_state_dict`
    reach the servers, so every worker must use them alike. So must it set weights by hand.
    """

    _step_supports_amp_scaling = True  # a GradScaler leaves unscaling and skipping to `step`

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: torch.nn.Module,
        *,
        strategy: str | type[Strategy] = "allreduce",
        clip_norm: float | None = None,
        backward_passes_per_step: int = 1,
        overlap: bool = True,
        as_rows: bool = True,
        keys: Callable[..., Any] | None = None,
        comm: object = None,
        **options: Any,
    ) -> None:
        ranks = rendezvous(strategy, comm, options, _gpu_of(model, options))
        self._placement = placement = ranks.placement
        self._originals = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._hyperparameters, self.defaults = (
            Hyperparameters(self._originals),
            self._originals[0].defaults,
        )
        self._describe = partial(describe, model, self._originals, as_rows)
        self._make_link = partial(
            Link,
            model,
            self._originals,
            keys=keys,
            passes=backward_passes_per_step,
            on_change=self._changed,
        )
        self._job_options = {"clip_norm": clip_norm, "overlap": overlap}
        everyone = ranks.present
        description = everyone.together(self._describe)
        everyone.require_same(_facts(model, self._originals, description) | self._job_options)
        if description["note"] and placement.is_first_worker and placement.cluster.size > 1:
            warnings.warn(f"{description['note']}.", stacklevel=2)
        self._rearrange(description)
        blueprint = partial(blueprint_of, self._originals, description, self._job_options)
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(placement.team.threads)
        self._lent: dict[torch.Tensor, Any] | None = None  # the state, while the user has it
        self._guard, self._warned = Elsewhere(), False
        first = self._first_state()
        self._join(ranks, self._bundles, self._job, blueprint)
        self._untrained = Untrained(model, lambda: self._link.trained)
        self.register("torch.untrained", self._untrained)
        self.register("torch.groups", self._hyperparameters)
        self._put(first)
        self._share_untrained()

    @property
    def samples(self) -> int:
        """What this worker's gradient is the mean of."""
        return self._link.samples

    @samples.setter
    def samples(self, samples: int) -> None:
        self._link.samples = checked_samples(samples)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The very groups of the wrapped optimizers, which schedulers change."""
        return self._hyperparameters.groups()

    @property
    def state(self) -> Any:  # type: ignore[override]
        """As PyTorch's. It is fetched when read, and goes back before the next step."""
        if not self._open:
            return defaultdict(
                dict, (pair for own in self._originals for pair in own.state.items())
            )
        if self._lent is None:
            states = self._states("state").items()
            self._lent = defaultdict(dict, {self._link.trained[name]: own for name, own in states})
        return self._lent

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._settle()
        link, strategy = self._link, self._running
        if float(getattr(self, "found_inf", 0)):
            link.withdraw()
            if self._placement.kind.synchronous:
                strategy.end_step(SKIP, link.groups.hyperparameters())
        else:
            scale = getattr(self, "grad_scale", None)
            link.push(1.0 if scale is None else 1 / float(scale))
            strategy.end_step(1.0, link.groups.hyperparameters())
        link.outdate()
        self._refresh()
        for original in self._originals:  # or their schedulers would warn
            vars(original)["_opt_called"] = True
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._link.zero_grad()
        groups = len(self.param_groups)
        if not set_to_none or self._frozen or groups != len(self._link.groups.groups):
            for original in self._originals:
                original.zero_grad(set_to_none)

    def ahead(self, batches: Iterable[Item], inputs: Callable[[Item], Any]) -> Iterator[Item]:
        """The same batches, with their rows asked for as early as the strategy can use.

        `inputs` gives the arguments with which the model will be called for a batch.
        """
        # It would count batches that were only asked for.
        if self._loop and batches is self._loop.iterator():
            raise InputError("ahead() cannot go around resumable(). Give that inputs= instead.")
        return ahead(batches, inputs, lambda: self._link.lookups)

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """As Worker's, in eval mode, without gradients, and with the first worker's buffers."""
        self._barrier("validate")
        self._share_untrained()
        modes = {module: module.training for module in self._link.model.modules()}
        self._link.model.eval()
        try:
            with torch.no_grad():
                return super().validate(batches, score)
        finally:
            for module, training in modes.items():
                module.training = training

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with the servers' state. Several optimizers' groups follow each other."""
        states = self._states("state_dict") if self._open else self._states_of_originals()
        numbers = {p: n for n, p in enumerate(p for g in self.param_groups for p in g["params"])}
        return {
            "state": {numbers[self._link.trained[name]]: own for name, own in states.items()},
            "param_groups": [
                group | {"params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, groups = state_dict["param_groups"], self.param_groups
        if [len(group["params"]) for group in saved] != [len(group["params"]) for group in groups]:
            raise InputError("the state dict has other parameter groups than this optimizer.")
        self._hyperparameters.load_state_dict(saved)
        self._barrier("load_state_dict")
        ours, theirs = ([p for g in own for p in g["params"]] for own in (groups, saved))
        numbers, states = dict(zip(ours, theirs, strict=True)), state_dict["state"]
        self._put_states({n: states.get(numbers[p], {}) for n, p in self._link.trained.items()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """To the last of the wrapped optimizers. Every worker must do it before the same step."""
        self._originals[-1].add_param_group(param_group)

    def export(self, path: str | os.PathLike[str] | None = None) -> torch.nn.Module:
        """A copy of the trained model in plain PyTorch, in eval mode, on every worker.

        The first worker also writes it to `path`, as safetensors, for `load_exported`.
        """
        self._barrier("export")
        self._share_untrained()
        model, bags = self._link.model, {}
        for name, (keys, values) in self._whole_rows(self._unbounded()).items():
            bag: Any = model.get_submodule(name.rpartition(".")[0])
            order = torch.from_numpy(keys.view(np.int64)).sort()
            weight = torch.from_numpy(values)[order.indices, : bag.width]
            bags[id(bag)] = TrainedBag(order.values, weight, bag.mode).to(bag.rows.device)
        plain = copy.deepcopy(model, bags).eval()
        for module in plain.modules():
            for number, hook in list(module._forward_pre_hooks.items()):
                if isinstance(hook, BeforeCall):
                    del (
                        module._forward_pre_hooks[number],
                        module._forward_pre_hooks_with_kwargs[number],
                    )
        self._barrier("export")

        def write() -> None:
            require_writable("export's path", Path(path or ""), ".safetensors")
            state = {
                name: own.cpu().contiguous().clone() for name, own in plain.state_dict().items()
            }
            if vocabulary := encodings.vocabulary_of(self):
                content = bytearray(encoded(vocabulary.state_dict()))
                state[VOCABULARY] = torch.frombuffer(content, dtype=torch.uint8)
            safetensors.torch.save_file(state, path or "")

        if path is not None:
            self._running.workers.on_first(write)
        return plain

    def _ahead(
        self, batches: Iterator[tuple[int, Item]], inputs: Any
    ) -> Iterator[tuple[int, Item]]:
        return self.ahead(batches, lambda numbered: inputs(numbered[1]))

    def _settle(self) -> None:
        """Carry out whatever was done to the model or the optimizers behind our back."""
        link = self._link
        if any(original.state is not self._guard for original in self._originals):
            raise InputError(
                "the wrapped optimizer's state was replaced, which would have no effect. Call "
                "load_state_dict() on the DistributedOptimizer."
            )
        edited = {name: own for bound in link.bounds for name, own in bound.edits().items()}
        edited |= {
            w.embedding.name: rows for w in link.watchers if (rows := w.edited()) is not None
        }
        if edited:
            self._put_edits(edited)
        if self._lent is not None:
            self._barrier_for("used the optimizer's state")
            lent, self._lent = self._lent, None
            self._put_states({name: lent.get(own, {}) for name, own in link.trained.items()})
        groups, outdated = self.param_groups, link.groups.outdated()
        if outdated or len(groups) != len(link.groups.groups) or self._thawed():
            self._barrier_for("changed which parameters are trained, or how")
            description = self._describe()
            if description["parameters"] == link.description["parameters"] and outdated:
                raise InputError(f"for {outdated}, a schedule may change only the learning rate.")
            self._start_anew(description)

    def _thawed(self) -> bool:
        return any(parameter.requires_grad for parameter in self._frozen)

    def _put_edits(self, edited: dict[str, torch.Tensor]) -> None:
        self._barrier_for(f"changed {next(iter(edited))} by hand")
        in_step = self._placement.kind.synchronous
        self._require_alike({name: in_step and checksum(own) for name, own in edited.items()})
        sparse = self._state.sparse
        dense = {name: to_numpy(own) for name, own in edited.items() if name not in sparse}
        rows = (rows_to_put(name, own) for name, own in edited.items() if name in sparse)
        self._put(chain([{"weights": dense}], *rows))

    def _require_alike(self, checksums: Mapping[str, int]) -> None:
        first, *others = self._running.workers.allgather(checksums)
        for theirs in others:
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"{name} was changed outside the optimizer, and not alike on every worker. "
                        "Make the same change on all."
                    )

    def _changed(self, name: str) -> None:
        if self.workers == 1 or not self._placement.kind.synchronous or self._warned:
            return
        problem = (
            f"the gradient of {name} was changed before step(). That changes this worker's own, "
            "where one process would change the mean of all. To clip, use clip_norm."
        )
        if self._job_options["overlap"]:
            raise InputError(
                f"{problem} If each worker's own is what you mean, pass overlap=False."
            )
        self._warned = True
        warnings.warn(problem, stacklevel=2)

    def _barrier(self, call: str) -> bool:
        self._settle()
        met = super()._barrier(call)
        link = self._link
        if self._placement.kind.synchronous and not self._watch and self.workers > 1:
            named = (pair for b in link.bounds for pair in zip(b.names, b.parameters, strict=True))
            self._require_alike({name: checksum(own) for name, own in named})
        link.outdate()
        return met

    def _barrier_for(self, reason: str) -> bool:
        met = super()._barrier_for(reason)
        for bound in self._link.bounds:  # a flush may have changed the weights
            bound.remember(self._watch)
        return met

    def _start_anew(self, description: Description) -> None:
        """With other tables, and all weights, state and gradients as they are."""
        link = self._link
        link.withdraw()
        rows = {
            n: {"keys": k, "values": v} for n, (k, v) in self._whole_rows(self._unbounded()).items()
        }
        pending = {
            w.embedding.name: w.for_step(self._changed)
            for w in link.watchers
            if w.embedding.name in rows
        }
        steps = self._take_home()
        first = self._first_state()
        self._restart(description if self.index == 0 else None)
        self._put(chain(first, [{"rows": rows, "steps": {name: steps[name] for name in rows}}]))
        self._link.samples = link.samples
        for embedding in self._link.lookups.embeddings:
            embedding.pending += pending.get(embedding.name, [])

    def _rearrange(self, description: Description) -> None:
        placement = self._placement
        self._link = link = self._make_link(description, placement)
        trained = set(link.trained.values())
        self._frozen = [
            p for group in self.param_groups for p in group["params"] if p not in trained
        ]
        self._bundles, self._job = (
            link.bundles,
            placement.job(
                link.tables,
                link.initial_weights() if placement.is_first_worker else {},
                hyperparameters=len(link.groups.hyperparameters()),
                **self._job_options,
            ),
        )

    def _first_state(self) -> Iterator[State]:
        """The embeddings' weights, and any state that the optimizers have. They give that up."""
        weights = {name: own.data for name, own in self._link.model.named_parameters()}
        states = self._states_of_originals()
        for original in self._originals:
            original.state = self._guard  # type: ignore[assignment]

        def parts() -> Iterator[State]:
            for name in self._sizes():
                yield from rows_to_put(name, weights[name])
            yield from to_put(states, self._sizes(), self._state.sparse)

        return parts() if self._placement.team.workers else iter(())

    def _sizes(self) -> dict[str, int]:
        return {name: rows for table in self._link.tables for name, rows in table.members}

    def _unbounded(self) -> list[str]:
        return [table.name for table in self._link.tables if table.sparse and not table.members]

    def _put_states(self, states: States) -> None:
        self._put(to_put(states, self._sizes(), self._state.sparse))

    def _states_of_originals(self) -> States:
        state = {p: own for original in self._originals for p, own in original.state.items()}
        return {name: state[p] for name, p in self._link.model.named_parameters() if p in state}

    def _states(self, call: str) -> States:
        self._barrier(call)
        return self._fetch({})[0]

    def _fetch(self, weights: Mapping[str, torch.Tensor]) -> tuple[States, dict[str, int]]:
        """All optimizer state, and each table's steps. It fills these embeddings' weights too."""
        state, trained = self._get(None), self._link.trained
        states, columns = states_of(state), {}
        for name, size in self._sizes().items():
            table, device = self._state.sparse[name], trained[name].device
            slots = RULES[table.optimizer.name].state_names
            blank = partial(
                torch.empty, size, table.width, dtype=trained[name].dtype, device=device
            )
            columns[name] = [weights.get(name), *(blank() for _ in slots)]
            if slots:
                states[name] = dict(zip(slots, columns[name][1:], strict=True))
                states[name]["step"] = torch.tensor(float(state["steps"][name]))
        for name, ids, values in self._rows(
            [n for n, own in columns.items() if weights or own[1:]]
        ):
            places, rows = torch.from_numpy(ids.view(np.int64)), torch.from_numpy(values)
            for out, part in zip(columns[name], rows.chunk(len(columns[name]), dim=1), strict=True):
                if out is not None:
                    out.index_copy_(0, places.to(out.device), part.to(out.device))
        for name, own in states.items():
            own |= {slot: part.to(trained[name].device) for slot, part in own.items() if part.ndim}
        return states, state["steps"]

    def _take_home(self) -> dict[str, int]:
        """Give the model all weights and the optimizers their state. Returns each table's steps."""
        with torch._C.DisableTorchFunctionSubclass():
            weights = {name: self._link.trained[name].data for name in self._sizes()}
        states, steps = self._fetch(weights)
        for original in self._originals:
            own = {parameter for group in original.param_groups for parameter in group["params"]}
            by_parameter = ((self._link.trained[name], state) for name, state in states.items())
            original.state = defaultdict(dict, {p: state for p, state in by_parameter if p in own})
        return steps

    def _share_untrained(self) -> None:
        self._untrained.load_state_dict(self._from_first(self._untrained.state_dict()))

    def _attach(self, strategy: Strategy | None) -> None:
        if strategy:
            held = strategy.holding.store.dense if strategy.holding else {}
            copies = any(bundle.name not in held for bundle in self._bundles)
            self._watch = any(strategy.workers.allgather(copies))
            self._link.attach(strategy)

    def _refresh(self, train: bool = True) -> None:
        self._link.point_at(self._pull_dense(train), self._watch)

    def _keep(self) -> None:
        self._share_untrained()
        self._take_home()
        torch.set_num_threads(self._threads_before)

    def _detach(self) -> None:
        self._link.detach()

    def _shed(self) -> None:
        for parameter in self._link.model.parameters():
            parameter.data = parameter.new_empty(0)


def _gpu_of(model: torch.nn.Module, options: dict[str, Any]) -> int | None:
    """In the simulator, parameters on the host stand for those on a GPU."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise InputError(
            f"the parameters are on {', '.join(sorted(map(str, devices)))}. Put them all on the "
            "CPU, or on one GPU."
        )
    if options.pop("device", None) == "cuda-sim":
        return 0
    return next((device.index for device in devices if device.type == "cuda"), None)


def _facts(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], description: Description
) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, own in (*model.named_parameters(), *model.named_buffers()):
        facts[name] = f"{tuple(own.shape)} {own.dtype}"
        if trained := description["parameters"].get(name):
            kind = type(optimizers[description["groups"][trained["group"]][0]]).__name__
            rows = f" in rows of {trained['shape'][1]}" if trained["as"] == "rows" else ""
            facts[name] = f"{facts[name]}{rows} under {kind} (group {trained['group']})"
    return facts
