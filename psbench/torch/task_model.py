"""A task's module in the training loop."""

import random
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from psbench.data import batch as data
from psbench.data.vocabulary import Vocabulary
from psbench.errors import CannotRunError, InputError, PsbenchError, gist
from psbench.models import task
from psbench.models.base import Design, Model
from psbench.record import Work
from psbench.runtime.placement import Placement
from psbench.runtime.trees import tree_of
from psbench.strategies.base import Pull, Strategy
from psbench.tables.spec import Params
from psbench.torch.batch import batch_of, side_by_side, tensor_of
from psbench.torch.elsewhere import in_chunks
from psbench.torch.link import Link
from psbench.torch.lookups import Opened
from psbench.torch.meetings import Want
from psbench.torch.rules import as_tensor, to_numpy
from psbench.torch.states import Hyperparameters, Replica
from psbench.torch.stepping import step_all
from psbench.torch.whole_batch import batch_norms, has_hooks
from psbench_kernels import Array

_LAUNCHES_A_MODULE = 6  # forwards, backwards and in the optimizer, with what lies between modules
# How PyTorch and CuPy complain of a tensor that is not with the others.
_MISPLACED = re.compile("(same|expected) device|can't convert cuda|CPU arrays cannot")


class TaskModel(Model):
    """The user's module itself. A synchronous step ends when the next begins, with its mean."""

    replica: Replica | None

    def __init__(self, owner: Any, design: Design) -> None:
        self._task, self._checking = owner, design.checking
        self._vocabulary = design.vocabulary or Vocabulary(design.example)
        self._backend, self._device = design.backend, torch.device("cpu")
        self._module, self._first = owner.module, owner._first
        owner._described(None)
        self.tables = []
        self._coming: deque[tuple[Sequence[Any], Opened]] = deque()  # arguments, and their pulls
        self._due: tuple[float, bool] | None = None  # a step's rate, and whether it has our rows

    def arrange(self, placement: Placement, lr_factor: float) -> dict[str, Any]:
        owner, kind = self._task, placement.kind
        try:
            description = owner._described(kind)
        except InputError as error:
            raise CannotRunError(str(error).rstrip(".")) from error
        if placement.team.workers:
            one = self._backend.xp.zeros(1, np.float32)
            self._device = owner._learned["device"] = as_tensor(self._backend, one).device
            if isinstance(owner.loss, torch.nn.Module):
                owner.loss.to(self._device)
        replica = owner._afresh(self._device, description["local"] and bool(placement.team.workers))
        self._link = link = Link(
            self._module, owner._optimizers, description, placement, owner.keys
        )
        link.lookups.sources = owner._learned.setdefault("sources", link.lookups.sources)
        self.tables, self.bundles = link.tables, link.bundles
        self.replica, self._seed = replica if link.local else None, placement.seed
        self._lr_factor, self._hyperparameters = lr_factor, link.hyperparameters(lr_factor)
        self._threads, self._in_step = placement.team.threads, kind.synchronous
        groups = Hyperparameters(owner._optimizers)
        self.registered = {"torch.untrained": owner._untrained, "torch.groups": groups}
        torch.manual_seed(placement.seed * placement.cluster.size + placement.cluster.rank)
        bounded = [embedding for embedding in link.lookups.embeddings if embedding.rows]
        if self._checking:  # filling large tables would take longer than all the rest
            for embedding in bounded:
                embedding.start = self._first[embedding.name]
            bounded = []

        def rows() -> Iterator[tuple[str, Array, Array]]:
            for embedding in bounded:
                yield from (
                    (embedding.name, *part) for part in in_chunks(self._first[embedding.name])
                )

        return {"initial_rows": rows, "overlap": True} | link.job_options

    def counted(self, usual: Work, forward: Callable[[], int]) -> Work:
        """The backward pass is taken to be twice the forward one."""
        with FlopCounterMode(display=False) as counter:
            samples = forward()
        return replace(
            usual,
            flops=3 * counter.get_total_flops() / samples,
            launches=_LAUNCHES_A_MODULE * len(list(self._module.modules())),
            keeps_dense=self._link.local,
        )

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._link.initial_weights()

    @contextmanager
    def attached(self, strategy: Strategy) -> Iterator[None]:
        link, workers = self._link, strategy.workers
        torch.set_num_threads(self._threads)
        for embedding in link.lookups.embeddings:
            own = embedding.parameter
            own.data = own.new_empty((), device=self._device).expand(own.shape)  # takes no memory
        self._coming.clear()
        # A check replays each worker's batch by itself.
        several = workers.size > 1 and not self._checking
        if several and (buffers := self._task._untrained.buffers()):
            source = workers.size - 1 if self._in_step else 0  # whose batch is never empty
            self._task._untrained.load_state_dict(tree_of(workers, source, buffers.copy))
        relates = batch_norms(self._module) or any(map(has_hooks, link.trained.values()))
        self._meetings = link.attach(strategy, several and self._in_step and bool(relates))
        self._sends_dense = several or self._checking or not link.local
        yield
        if self._due:
            with closing(strategy.pull_dense()) as pull:
                self._update(pull.wait().dense)
        for parameter in link.trained.values():
            parameter.grad = None
        link.detach()
        for name, parameter in link.trained.items():
            if not (self.replica and name in self.replica.parameters):
                parameter.data = self._first[name]

    def pull(self, strategy: Strategy, batch: data.Batch) -> Pull:
        arguments = self._arguments_for(batch)
        opened = self._link.lookups.open_for(arguments, {}, train=True)
        self._coming.append((arguments, opened))
        return opened.pull

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return {}

    def logits(self, params: Params, batch: data.Batch) -> Array:
        """Outputs that are not a row for each sample are scored here, batch by batch."""
        owner, backend, rows = self._task, self._backend, len(batch)
        with torch.no_grad(), self._on_one_device():
            outputs, parts = self._forward(params, batch), list[Any]()
            form = task.flattened(outputs, parts)
            if "by batch" not in owner._learned:
                task.flattened(
                    self._forward(params, batch.slice(0, max(rows - 1, 1))), fewer := list[Any]()
                )
                owner._learned["by batch"] = not all(
                    torch.is_tensor(own) and own.shape == (rows, *other.shape[1:])
                    for own, other in zip(parts, fewer, strict=True)
                )
            self._link.outdate()
            if not (owner._learned["by batch"] or torch.is_tensor(outputs)):
                owner._learned["outputs"] = form, [own.shape[1:] for own in parts]
                outputs = side_by_side(parts)
            if not owner._learned["by batch"]:
                return backend.borrow(outputs.detach().float().contiguous())
            task.require_own_scores(owner)
            assert owner.metric
            loss = float(owner._loss(outputs, *self._targets(batch)))
        arrays = tree_map_only(torch.Tensor, to_numpy, (outputs, *self._targets(batch)))
        metric = float(task.weighted(owner.metric, *arrays))
        return backend.to_device(np.tile([metric, loss], (rows, 1)))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Any, dict[str, Array]]:
        link, loss = self._link, torch.zeros(())
        strategy = link.lookups.strategy
        if self._due:
            self._update(params.dense)
        arguments, opened = self._coming.popleft()
        link.lookups.use(opened)
        for parameter in link.trained.values():
            parameter.grad = None
        link.samples = len(batch)
        if self.replica:  # so a resumed training draws what an unbroken one does
            self._draw_by(
                zlib.crc32(f"{self._seed} {strategy.workers.rank} {self.replica.updates}".encode())
            )
        if len(batch):
            with self._on_one_device():
                outputs = self._forward(params, batch, arguments)
                loss = self._task._loss(outputs, *self._targets(batch))
            torch.autograd.backward(loss)
        strategy.meter.enter("push")
        if self._meetings:
            self._meetings.hold(Want.MEAN, len(batch))
        if self._sends_dense:
            link.push_dense(len(batch))
        link.push_rows(len(batch))
        link.outdate(release=False)
        return loss.detach(), {}

    def end_step(self, strategy: Strategy, lr_scale: float) -> None:
        strategy.end_step(lr_scale, self._hyperparameters)
        if self.replica:
            self._due = lr_scale * self._lr_factor, bool(self._link.samples)
            if not self._sends_dense:
                self._update(None)

    def _update(self, means: Mapping[str, Array] | None) -> None:
        """The user's optimizers step."""
        link, replica = self._link, self.replica
        assert replica
        assert self._due
        (factor, counted), self._due = self._due, None
        replica.updates += 1
        with link.lookups.strategy.meter.during("update"):
            if means is not None:
                link.take_mean(means, counted and not self._checking)
            if all(own.grad is None for own in replica.parameters.values()):
                return
            rates = [(group, group["lr"]) for group in replica.groups.groups() if factor != 1]
            for group, lr in rates:
                group["lr"] = lr * factor
            step_all(link, self._task._optimizers, hooked=True)
            for group, lr in rates:
                group["lr"] = lr

    def _targets(self, batch: data.Batch) -> list[Any]:
        tensor = partial(tensor_of, backend=self._backend)
        return [task.targets_of(batch, tensor), tensor(batch.weights)]

    def _forward(
        self, params: Params, batch: data.Batch, pulled_for: Sequence[Any] | None = None
    ) -> Any:
        """A training step brings the arguments that its pull was opened for."""
        training = pulled_for is not None
        if self._module.training != training:
            self._module.train(training)
        self._link.point_at(params.dense, watch=False)
        if self._checking:  # whoever replays this batch draws the same numbers
            labels, keys = map(self._backend.to_host, (batch.labels, batch.keys))
            self._draw_by(zlib.crc32(labels.tobytes() + keys.tobytes()))
        return self._module(*(pulled_for or self._arguments_for(batch)))

    def _draw_by(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)

    def _arguments_for(self, batch: data.Batch) -> Sequence[Any]:
        backend = self._backend
        arguments: Any = (
            batch.arguments(partial(tensor_of, backend=backend))
            if isinstance(batch, task.OwnRows)
            else [batch_of(task.features(batch, self._vocabulary, backend), backend)]
        )
        if self._task.inputs:
            with self._on_one_device():
                arguments = self._task.inputs(*arguments)
        return arguments if type(arguments) in (tuple, list) else [arguments]

    @contextmanager
    def _on_one_device(self) -> Iterator[None]:
        """A model that was written for CPUs is the usual failure on a GPU."""
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if self._backend.on_host or not _MISPLACED.search(str(error)):
                raise
            raise PsbenchError(
                f"the model runs on a GPU, but has a tensor elsewhere ({gist(error)}). Make its "
                "tensors on the device of its inputs, or use --device cpu."
            ) from error
