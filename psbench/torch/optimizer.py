"""The optimizer wrapper."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from psbench.errors import InputError
from psbench.files import require_writable
from psbench.library import encodings
from psbench.library.dealing import Part
from psbench.library.rendezvous import rendezvous
from psbench.library.sharing import Share
from psbench.library.worker import Item, Worker, checked_samples
from psbench.runtime.state import State
from psbench.strategies.base import Strategy
from psbench.torch import exporting, stepping
from psbench.torch.alike import make_alike, require_same_edits
from psbench.torch.blueprint import blueprint_of
from psbench.torch.describing import Description, describe, outdated
from psbench.torch.elsewhere import Elsewhere, refuse, rows_to_put
from psbench.torch.in_step import InStep
from psbench.torch.link import Link
from psbench.torch.lookups import ahead
from psbench.torch.rules import to_numpy
from psbench.torch.states import Hyperparameters, Replica, Untrained

_wrappers = WeakValueDictionary[int, "DistributedOptimizer"]()


class DistributedOptimizer(Worker, torch.optim.Optimizer):
    """Trains `model` under a strategy, with one torch.optim optimizer or several.

    Under a synchronous strategy, `.grad` is the workers' mean after `backward()`, and the wrapped
    optimizers make the step. Any attribute that the wrapper lacks is that of the first.
    """

    _step_supports_amp_scaling = False  # whatever the wrapped optimizer says
    _replica: Replica | None
    _in_step: InStep | None = None
    _weight = 1  # that `share` gives the present batch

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
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm is {clip_norm}, but must be above 0.")
        self._model, self._keys, self._hyperparameters = (
            model,
            keys,
            Hyperparameters(self._originals),
        )
        self._describe = partial(describe, model, self._originals, placement.kind, as_rows)
        self._clip_norm, self._passes = clip_norm, backward_passes_per_step
        self._job_options = {"overlap": overlap}
        self._samples: int | None = None  # if the user has said
        everyone = ranks.present
        description = everyone.together(self._describe)
        asked = {"clip_norm": clip_norm, "backward_passes_per_step": backward_passes_per_step}
        everyone.require_same(
            _facts(model, self._originals, description) | asked | self._job_options
        )
        if description["note"] and placement.is_first_worker and placement.cluster.size > 1:
            warnings.warn(f"{description['note']}.", stacklevel=2)
        self._untrained = Untrained(model, lambda: self._link.trained)
        self._rearrange(description)
        blueprint = partial(blueprint_of, self._originals, description, self._job_options)
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(placement.team.threads)
        first = self._first_state()
        self._join(ranks, self._bundles, self._job, blueprint)
        _wrappers[id(self)] = self
        self.register("torch.untrained", self._untrained)
        self.register("torch.groups", self._hyperparameters)
        self._put(first)
        self._untrained.load_state_dict(self._from_first(self._untrained.state_dict()))
        if self._replica and self.workers > 1:
            self._replica.put(self._from_first(self._replica.get()))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_originals" not in vars(self):
            raise AttributeError(name)
        return getattr(self._originals[0], name)

    @property
    def samples(self) -> int:
        """What this worker's gradient is the mean of."""
        return self._link.samples

    @samples.setter
    def samples(self, samples: int) -> None:
        self._samples, before = checked_samples(samples), self._link.samples
        self._link.samples = self._samples if self._weight else 0
        if self._in_step and self._link.samples != before:
            self._in_step.reweigh()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The very groups of the wrapped optimizers, which schedulers change."""
        return self._hyperparameters.groups()

    @property
    def state(self) -> Any:  # type: ignore[override]
        """As PyTorch's. What lies in tables is fetched when read, and goes back before a step."""
        if self._open and self._elsewhere.owners and not self._elsewhere.is_lent:
            self._barrier("state")
            self._fetch(with_weights=False)
        first, *others = self._originals
        return stepping.JointState(self._originals) if others else first.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._require_open()
        first, *others = self._originals
        is_plain = self._link.local and not (others or self._link.rows)
        calls_closure = closure and is_plain and stepping.needs_closure(first)
        with torch.enable_grad():
            loss = closure() if closure and not calls_closure else None
        if self._in_step:
            self._in_step.require_mean()
        self._settle()
        link, update = self._link, partial(stepping.step_all, self._link, self._originals)
        if closure and calls_closure:
            update = partial(first.step, partial(self._evaluated, closure))
        else:
            self._clip()
            self._run_hooks(after=False)
        if self._in_step:
            outcome = self._in_step.step(update)
        else:
            self._push()
            outcome = update() if link.local else None
        if not calls_closure:
            self._run_hooks(after=True)
        self._steps += 1
        if self._replica:
            self._replica.updates += 1
        for original in self._originals:  # or their schedulers would warn
            vars(original)["_opt_called"] = True
        return outcome if calls_closure else loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._in_step:
            self._in_step.forget()
        stepping.zero_grads(self._originals, set_to_none)

    def ahead(self, batches: Iterable[Item], inputs: Callable[[Item], Any]) -> Iterator[Item]:
        """The same batches, with their rows asked for as early as the strategy can use.

        `inputs` gives the arguments with which the model will be called for a batch.
        """
        # It would count batches that were only asked for.
        if self._loop and batches is self._loop.iterator():
            raise InputError("ahead() cannot go around resumable(). Give that inputs= instead.")
        if isinstance(batches, Share):
            return iter(batches.with_inputs(inputs))
        return ahead(batches, inputs, lambda: self._link.lookups)

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """As Worker's, in eval mode, without gradients, and with the first worker's buffers."""
        self._barrier("validate")
        self._share_buffers()
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            with torch.no_grad():
                return super().validate(batches, score)
        finally:
            for module, training in modes.items():
                module.training = training

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with the tables' state. Several optimizers' groups follow each other."""
        if not (self._open and self._elsewhere.owners):
            return stepping.joint_state_dict(self._originals, ())
        self._barrier("state_dict")
        self._fetch(with_weights=False)
        whole = stepping.joint_state_dict(self._originals, self._elsewhere.lent())
        self._elsewhere.guard()
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stepping.load_joint_state_dict(self._originals, state_dict)
        if self._open:
            self._settle()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """To the last of the wrapped optimizers. Every worker must do it before the same step."""
        self._originals[-1].add_param_group(param_group)

    def export(self, path: str | os.PathLike[str] | None = None) -> torch.nn.Module:
        """A copy of the trained model in plain PyTorch, in eval mode, on every worker.

        The first worker also writes it to `path`, as safetensors, for `load_exported`.
        """
        self._barrier("export")
        self._share_buffers()
        bags = {}
        for name, (keys, values) in self._whole_rows(self._elsewhere.unbounded).items():
            order = torch.from_numpy(keys.view(np.int64)).sort()
            weight = torch.from_numpy(values)[order.indices, : self._state.sparse[name].width]
            bags[name.rpartition(".")[0]] = order.values, weight
        plain = exporting.plain_copy(self._model, bags)
        self._barrier("export")
        self._refresh()

        def write(path: Path) -> None:
            require_writable("export's path", path, ".safetensors")
            exporting.write(plain, path, self._untrained.changed(), encodings.vocabulary_of(self))

        if path is not None:
            self._running.workers.on_first(partial(write, Path(path)))
        return plain

    def _evaluated(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._in_step:
            self._in_step.require_mean()
            loss = self._in_step.mean_loss(loss) if torch.is_tensor(loss) else loss
        self._clip()
        return loss

    def _clip(self) -> None:
        if self._clip_norm:
            stepping.clip(self._link.trained.values(), self._clip_norm)

    def _run_hooks(self, after: bool) -> None:
        on_servers = not (self._link.local or self._placement.kind.racy)
        if stepping.run_hooks(self._originals, after) and on_servers and (edited := self._edits()):
            raise InputError(
                f"a step hook changed {next(iter(edited))}, which lies on the servers. Choose a "
                "synchronous strategy."
            )

    def _push(self) -> None:
        link = self._link
        if not link.local:
            link.push_dense(link.samples)
        if link.rows or not link.local:
            link.push_rows(link.samples)
            self._running.end_step(1.0, link.hyperparameters())
            link.outdate()
            self._refresh()

    def _progress(self) -> object:
        return self._steps, self._link.listener.passes

    def _weigh(self, weight: int, changed: bool = False) -> bool:
        """The batch may train other wrappers' models too."""
        if not self._in_step:
            return bool(weight)
        wrappers = [(own, own._in_step) for own in _wrappers.values() if own._in_step]
        for _, in_step in wrappers if changed else ():
            in_step.before_reading()
        if not weight and any(in_step.waiting for _, in_step in wrappers):
            return False  # its earlier passes must keep their weight
        for own, _ in wrappers:
            own._weight = weight
            own._link.samples = weight and (weight if own._samples is None else own._samples)
        return True

    def _ahead(self, parts: Iterator[Part], inputs: Any) -> Iterator[Part]:
        return self.ahead(parts, lambda part: inputs(part.batch))

    def _settle(self) -> None:
        """Carry out whatever was done to the model or the optimizers behind our back."""
        link = self._link
        if edited := self._edits():
            self._put_edits(edited)
        if self._elsewhere.is_lent:
            self._barrier_for("used the optimizer's state")
            self._put(self._elsewhere.given_up())
        odd = outdated(link.description, self._originals)
        thawed = any(parameter.requires_grad for parameter in self._frozen)
        if odd or thawed or len(self.param_groups) != link.group_count:
            self._barrier_for("changed which parameters are trained, or how")
            description = self._describe()
            if odd and "rule" in description["parameters"].get(odd, {}):
                raise InputError(f"for {odd}, a schedule may change only the learning rate.")
            self._start_anew(description)

    def _edits(self) -> dict[str, torch.Tensor]:
        link, edited = self._link, dict[str, torch.Tensor]()
        for bound in link.bounds:
            if link.local:
                bound.require_unconverted()
            else:
                edited |= bound.edits()
        return edited | {
            w.embedding.name: rows for w in link.watchers if (rows := w.edited()) is not None
        }

    def _put_edits(self, edited: dict[str, torch.Tensor]) -> None:
        self._barrier_for(f"changed {next(iter(edited))} by hand")
        require_same_edits(self._running.workers, edited, self._placement.kind.synchronous)
        sparse = self._state.sparse
        dense = {name: to_numpy(own) for name, own in edited.items() if name not in sparse}
        rows = (rows_to_put(name, own) for name, own in edited.items() if name in sparse)
        self._put(chain([{"weights": dense}], *rows))

    def _flush(self) -> None:
        if self._in_step:
            self._in_step.stop()
        super()._flush()

    def _barrier(self, call: str) -> bool:
        self._settle()
        met = super()._barrier(call)
        if met and self._in_step and self._replica:
            make_alike(self._running.workers, self._replica.parameters)
        self._link.outdate()
        return met

    def _barrier_for(self, reason: str) -> bool:
        met = super()._barrier_for(reason)
        for bound in () if self._link.local else self._link.bounds:
            bound.remember(self._watch)  # a flush may have changed the weights
        return met

    def _start_anew(self, description: Description) -> None:
        """With other tables, and all weights, state and gradients as they are."""
        link, updates = self._link, self._replica.updates if self._replica else 0
        link.listener.gather(link.rows)
        grads = {own.embedding.name: own for own in link.rows if own.embedding.rows is None}
        whole = self._whole_rows(grads)
        rows = {name: {"keys": keys, "values": values} for name, (keys, values) in whole.items()}
        steps = self._fetch(with_weights=True)
        self._restart(description if self.index == 0 else None)
        self._put(
            chain(
                self._first_state(), [{"rows": rows, "steps": {name: steps[name] for name in rows}}]
            )
        )
        for own in self._link.rows:
            if earlier := grads.get(own.embedding.name):
                own.take_over(earlier)
        self._link.samples = link.samples
        if self._replica:
            self._replica.updates = updates

    def _rearrange(self, description: Description) -> None:
        placement, originals = self._placement, self._originals
        self._link = link = Link(self._model, originals, description, placement, self._keys)
        self._elsewhere, trained = Elsewhere(link, originals), set(link.trained.values())
        self._frozen = [p for own in self.param_groups for p in own["params"] if p not in trained]
        own = {name: p for name, p in link.trained.items() if name not in self._elsewhere.owners}
        self._replica = Replica(own, originals, self._untrained) if link.local else None
        initial = link.initial_weights() if placement.is_first_worker else {}
        job = placement.job(link.tables, initial, **link.job_options, **self._job_options)
        self._bundles, self._job = link.bundles, job

    def _first_state(self) -> Iterator[State]:
        """The embeddings' weights, and the state that the optimizers must give up."""
        if not self._placement.team.workers:
            return iter(())
        with torch._C.DisableTorchFunctionSubclass():
            weights = [rows_to_put(n, self._link.trained[n].data) for n in self._elsewhere.sizes]
        return chain(*weights, self._elsewhere.given_up())

    def _fetch(self, with_weights: bool) -> dict[str, int]:
        """After a barrier: lend the optimizers their state. Returns each table's steps."""
        elsewhere = self._elsewhere
        state = self._get(None) if elsewhere.owners else {"optimizer": {}, "steps": {}}
        names = [name for name in elsewhere.sizes if with_weights or elsewhere.slots(name)]
        elsewhere.lend(state, self._rows(names), with_weights)
        return state["steps"]

    def _share_buffers(self) -> None:
        self._untrained.load_state_dict(self._from_first(self._untrained.buffers()))

    def _attach(self, strategy: Strategy | None) -> None:
        if not strategy:
            return
        link, held = self._link, strategy.holding.store.dense if strategy.holding else {}
        copies = any(bundle.name not in held for bundle in self._bundles)
        self._watch = any(strategy.workers.allgather(copies))
        meetings = link.attach(strategy, together=link.local and strategy.workers.size > 1)
        if meetings and self._replica:
            link.listener = self._in_step = InStep(link, meetings, self._replica, self._passes)
        owners = {id(own): own for own in self._elsewhere.owners.values()}.values()
        self._guards = [own.register_step_pre_hook(refuse) for own in owners]

    def _refresh(self, train: bool = True) -> None:
        self._link.point_at(self._pull_dense(train), self._watch)

    def _keep(self) -> None:
        self._share_buffers()
        self._fetch(with_weights=True)
        torch.set_num_threads(self._threads_before)

    def _detach(self) -> None:
        self._link.detach()
        self._in_step = None
        while self._guards:
            self._guards.pop().remove()

    def _shed(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        for original in self._originals:
            original.state.clear()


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
    kinds = [type(own).__name__ for own in optimizers for _ in own.param_groups]
    for name, own in (*model.named_parameters(), *model.named_buffers()):
        facts[name] = f"{tuple(own.shape)} {own.dtype}"
        if trained := description["parameters"].get(name):
            kind = kinds[trained["group"]]
            rows = f" in rows of {trained['shape'][1]}" if trained["as"] == "rows" else ""
            facts[name] = f"{facts[name]}{rows} under {kind} (group {trained['group']})"
    return facts
