"""JAX: any pytree of parameters, with any optax optimizer."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from psbench.cluster.devices import Devices
from psbench.data import batch as data
from psbench.data.objectives import Number
from psbench.errors import CannotRunError, InputError, gist
from psbench.library.rendezvous import rendezvous
from psbench.library.worker import Worker
from psbench.models import task
from psbench.models.base import Design, Model
from psbench.models.saved import Saved
from psbench.models.slots import Slots
from psbench.runtime.bundles import Bundle, Tensor, bundled
from psbench.runtime.placement import Placement, required
from psbench.strategies.base import Strategy
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.optimizers import Step
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array

__all__ = ["Batch", "DistributedOptimizer", "Task"]

# JAX reads this at its first computation. Otherwise each rank's takes three quarters of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def named(tree: Any, prefix: str = "params") -> dict[str, Any]:
    return {
        prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Structure:
    """What a tree of parameters is, without its values."""

    def __init__(self, params: Any) -> None:
        self._tree = jax.tree.structure(params)
        self.leaves = {n: jax.eval_shape(jnp.asarray, leaf) for n, leaf in named(params).items()}
        for name, leaf in self.leaves.items():
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise InputError(f"{name} is {leaf.dtype}, and has no gradient. Keep it outside.")
        self.dtype = (
            "float64" if any(t.dtype == np.float64 for t in self.leaves.values()) else "float32"
        )

    def tensors(self, dtype: str | None = None) -> list[Tensor]:
        return [Tensor(name, leaf.shape, dtype or self.dtype) for name, leaf in self.leaves.items()]

    def tree(self, leaves: Mapping[str, Any]) -> Any:
        return self._tree.unflatten(leaves[name] for name in self.leaves)

    def whole(self, some: Mapping[str, Any]) -> Any:
        """With a single zero for each of the other leaves."""
        return self.tree(
            {
                name: jnp.asarray(some[name] if name in some else np.zeros((1,) * t.ndim), t.dtype)
                for name, t in self.leaves.items()
            }
        )

    def copied(self, arrays: Mapping[str, Array]) -> Any:
        """JAX takes arrays to be immutable, and a table is not."""
        return self.tree(
            {n: jnp.asarray(np.array(arrays[n], t.dtype)) for n, t in self.leaves.items()}
        )


def dependencies(
    optimizer: Any, structure: Structure, own: Collection[str]
) -> tuple[set[str], set[str]]:
    """The parameters, and the parts of the state, that can ever affect these parameters."""
    params = structure.tree(structure.leaves)
    try:
        state = jax.eval_shape(optimizer.init, params)
        program = jax.make_jaxpr(optimizer.update)(params, state, params).jaxpr
    except TypeError as error:
        raise InputError(
            f"the optimizer needs more than gradients and parameters ({error}). Choose another."
        ) from error
    leaves, slots = list(structure.leaves), list(named(state, "state"))
    needed: set[str] = set()
    while True:
        used = dce_jaxpr(program, [n in own for n in leaves] + [slot in needed for slot in slots])[
            1
        ]
        inputs = {
            name for name, is_used in zip(leaves + slots + leaves, used, strict=True) if is_used
        }
        if inputs.intersection(slots) <= needed:
            return inputs.intersection(leaves), needed
        needed |= inputs.intersection(slots)


class Bridge:
    """Calls JAX's functions on a backend's arrays, and returns that backend's arrays.

    On a GPU, JAX has a queue of its own, and wants inputs that are aligned and never change. So
    each side gets copies, which stay on the GPU, and waits until the other is done.
    """

    def __init__(self, backend: Backend, devices: Devices) -> None:
        self.backend, self._devices = backend, devices

    def placed(self) -> AbstractContextManager[object]:
        """A rank that has a GPU may still have a role on the host."""
        aside = self.backend.on_host and self._devices.gpu_of
        return jax.default_device("cpu") if aside else nullcontext()

    def call(self, function: Callable[..., Any], *arrays: Any) -> Any:
        if self.backend.on_host:
            with self.placed():
                return jax.tree.map(np.array, function(*arrays))
        lent = jax.tree.map(self._lent, arrays)
        results = jax.block_until_ready(function(*lent))
        self._devices.enter()  # JAX leaves current the GPU that it last touched
        copies = jax.tree.map(self._copied, results)
        self.backend.synchronize()
        return copies

    def _lent(self, array: Array) -> Any:
        if not array.size:  # it has no address to share
            return np.empty(array.shape, array.dtype)
        return jnp.from_dlpack(self.backend.lend(array.copy()))

    def _copied(self, result: jax.Array) -> Array:
        if not result.size:
            return self.backend.xp.empty(result.shape, result.dtype)
        return self.backend.borrow(result).copy()


class OwnOptimizer:
    """It sees the whole tree, for masks and labels, but others' leaves as single zeros."""

    def __init__(
        self,
        optimizer: Any,
        structure: Structure,
        placement: Placement,
        bundle: Bundle,
        weights: Array,
    ) -> None:
        self._optimizer, self._structure, self._bundle = optimizer, structure, bundle
        self._weights = weights
        backend = cpu_backend() if isinstance(weights, np.ndarray) else placement.backend
        self._bridge = Bridge(backend, placement.devices)
        self._slots = dependencies(optimizer, structure, bundle.views(weights))[1]
        self._state: Any = None  # made at first use, when the weights have come

    def update(self, grads: Array, scale: float, step: Step) -> None:
        static, state = (self._optimizer.update, self._structure, self._bundle), self._current()

        def stepped(weights: Any, grads: Any) -> Any:
            fresh, self._state = _stepped(*static, weights, grads, scale, step.lr_scale, state)
            return fresh

        self._weights[:] = self._bridge.call(stepped, self._weights, grads)

    def state(self) -> dict[str, Array]:
        slots = named(self._current(), "state").items()
        return {slot: _portable(leaf) for slot, leaf in slots if slot in self._slots}

    def load(self, state: Mapping[str, Array]) -> None:
        self._state = None
        slots = named(self._current(), "state")
        with self._bridge.placed():
            leaves = [
                _like(leaf, state[slot]) if slot in self._slots and slot in state else leaf
                for slot, leaf in slots.items()
            ]
        self._state = jax.tree.structure(self._state).unflatten(leaves)

    def _current(self) -> Any:
        if self._state is None:
            own = self._bundle.views(self._bridge.backend.to_host(self._weights))
            with self._bridge.placed():
                state = self._optimizer.init(self._structure.whole(own))
                # Copies: the state is donated, so it must share memory with nothing.
                self._state = jax.block_until_ready(jax.tree.map(jnp.copy, state))
        return self._state


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=7)
def _stepped(
    update: Callable[..., Any],
    structure: Structure,
    bundle: Bundle,
    weights: Any,
    grads: Any,
    scale: float,
    lr_scale: float,
    state: Any,
) -> tuple[Any, Any]:
    """It belongs to no instance, or each training would compile it again on the clock."""
    params, mean = (structure.whole(bundle.views(flat)) for flat in (weights, grads * scale))
    updates, state = update(mean, state, params)
    fresh = optax.apply_updates(params, jax.tree.map(lambda own: own * lr_scale, updates))
    return _packed(bundle, named(fresh)), state


def _packed(bundle: Bundle, leaves: Mapping[str, Any]) -> jax.Array:
    """As `Bundle.packed`, under jit: one array crosses the bridge faster than many."""
    dtype = bundle.tensors[0].dtype
    parts = [jnp.zeros(bundle.flags, dtype)]
    for tensor, (start, stop) in zip(bundle.tensors, pairwise(bundle.starts), strict=True):
        flat = leaves[tensor.name].ravel().astype(dtype)
        parts.append(jnp.pad(flat, (0, stop - start - tensor.size)))
    return jnp.concatenate(parts)


def _portable(leaf: Any) -> Array:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.array(jax.random.key_data(leaf))
    return np.array(leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None)


def _like(leaf: Any, saved: Array) -> Any:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf))
    return jnp.array(saved, leaf.dtype)


def _tables(
    optimizer: Any, structure: Structure, placement: Placement, dtype: str | None = None
) -> tuple[list[Bundle], list[TableSpec]]:
    if placement.kind.racy:
        raise CannotRunError(
            "it keeps optimizer state in shared memory, and optax's cannot lie there. Choose "
            "another strategy"
        )
    bundles = bundled(structure.tensors(dtype), len(placement.team.roles.servers))
    shares = [{tensor.name for tensor in bundle.tensors} for bundle in bundles]
    if not all(dependencies(optimizer, structure, own)[0] <= own for own in shares):
        bundles = bundled(structure.tensors(dtype), 1)
        if placement.cluster.rank == 0:
            warnings.warn(
                "the optimizer looks at all parameters at once, so one server holds them all.",
                stacklevel=3,
            )
    own_optimizer = partial(OwnOptimizer, optimizer, structure, placement)
    return bundles, [bundle.spec(own_optimizer) for bundle in bundles]


def _views(bundles: Sequence[Bundle], tables: Mapping[str, Array]) -> dict[str, Array]:
    return {name: view for b in bundles for name, view in b.views(tables[b.name]).items()}


class DistributedOptimizer(Worker):
    """Trains a pytree under a strategy. The optax optimizer runs where the weights are."""

    params: Any  # as of the last step, load or validation

    def __init__(
        self,
        optimizer: Any,
        params: Any,
        *,
        strategy: str | type[Strategy] = "allreduce",
        comm: object = None,
        **options: Any,
    ) -> None:
        ranks = rendezvous(strategy, comm, options)
        placement = ranks.placement
        self._structure = structure = ranks.present.together(lambda: Structure(params))
        ranks.present.require_same(
            {name: f"{t.shape} {t.dtype}" for name, t in structure.leaves.items()}
        )
        with required(placement.name):
            bundles, tables = _tables(optimizer, structure, placement)
        weights = named(params)
        first = placement.is_first_worker
        initial = {bundle.name: bundle.packed(weights) for bundle in bundles if first}
        self._join(ranks, bundles, placement.job(tables, initial))
        self._grads = {bundle.name: bundle.zeros() for bundle in bundles}
        self._refresh()

    def step(self, grads: Any, samples: int = 1) -> Any:
        """Take the mean gradient over so many samples, and return the new parameters."""
        leaves = named(grads)
        for name in self._structure.leaves | leaves:
            ours, theirs = (
                np.shape(t[name]) if name in t else "absent"
                for t in (self._structure.leaves, leaves)
            )
            if ours != theirs:
                raise InputError(f"{name} is {ours}, but its gradient is {theirs}.")
        for name, view in _views(self._bundles, self._grads).items():
            view[...] = leaves[name]
        self._step(self._grads, samples)
        return self.params

    def _refresh(self, train: bool = True) -> None:
        self.params = self._structure.copied(self._pull_weights(train))


class Batch(NamedTuple):
    """Rows of `--data`."""

    dense: jax.Array  # [rows, features]
    embeddings: jax.Array  # [rows, slots, width]: each slot's sum of rows, from a sparse table


@dataclass(frozen=True)
class Task(task.Task):
    """`apply(params, batch)` or, if the task has batches of its own, `apply(params, *inputs)`."""

    apply: Callable[..., jax.Array]
    params: Any
    width: int = 16  # of the embeddings

    _wrapping = "psbench.jax.DistributedOptimizer(optimizer, params, {})"

    def _use(self, gpu: int | None) -> str | None:
        try:
            devices = jax.local_devices(backend="cpu" if gpu is None else "cuda")
        except RuntimeError as error:
            if gpu is None:  # JAX_PLATFORMS leaves it no choice
                return None
            return f'JAX cannot start CUDA ({gist(error)}). Install "jax[cuda13]" or "jax[cuda12]"'
        own = [device for device in devices if gpu is None or device.local_hardware_id == gpu]
        if not own:
            return f"JAX does not see GPU {gpu}. Let it see all, or use CUDA_VISIBLE_DEVICES"
        jax.config.update("jax_default_device", own[0])
        self._learned["on a GPU"] = gpu is not None
        return None

    def _exactly(self) -> AbstractContextManager[object]:
        """By default JAX rounds a GPU's factors to 10 bits, each process in its own way."""
        on_gpu = self._learned["on a GPU"]
        return jax.default_matmul_precision("highest") if on_gpu else nullcontext()

    def _model(self, design: Design) -> Model:
        return _Model(self, design.example, design.backend)

    def _served(self, design: Design, saved: Saved) -> Callable[[data.Batch], Array]:
        model, applied = _Model(self, design.example, design.backend), jax.jit(self._applied)
        shapes = {name: leaf.shape for name, leaf in self._structure.leaves.items()}
        saved.require_fit(shapes | {t.name: ("rows", t.width) for t in model.tables}, saved.weights)
        leaves = named(self._structure.copied(saved.weights))

        def outputs(batch: data.Batch) -> Array:
            # Each new shape would be compiled, so a batch is padded to a power of two.
            padded = batch.take(np.arange(1 << (len(batch) - 1).bit_length()) % len(batch))
            arguments = model._arguments(saved.params(model.keys(padded)), padded)
            return np.array(applied(leaves, *arguments))[: len(batch)]

        return outputs

    def _loss(self, outputs: Any, targets: Any, weights: Any) -> Any:
        if self.loss:
            return task.weighted(self.loss, outputs, targets, weights)
        if weights is not None:
            return self._loss(outputs, targets, None) * weights[0]  # it gets one row at a time
        if self._objective.shape:
            classes = targets.astype(np.int32)
            return optax.softmax_cross_entropy_with_integer_labels(outputs, classes).mean()
        is_number = isinstance(self._objective, Number)
        each = optax.l2_loss if is_number else optax.sigmoid_binary_cross_entropy
        return each(outputs.reshape(targets.shape), targets).mean()

    @cached_property
    def _structure(self) -> Structure:
        return Structure(self.params)

    def _applied(self, leaves: Any, embeddings: Any, inputs: Any) -> Any:
        arguments = inputs if self.train is not None else [Batch(inputs[0], embeddings)]
        return self.apply(self._structure.tree(leaves), *arguments)

    @cached_property
    def _outputs(self) -> Callable[..., Any]:
        def outputs(bundles: Sequence[Bundle], dense: Any, embeddings: Any, inputs: Any) -> Any:
            return self._applied(_views(bundles, dense), embeddings, inputs).astype(np.float32)

        return jax.jit(outputs, static_argnums=0)

    @cached_property
    def _gradients(self) -> Callable[..., Any]:
        def loss(leaves: Any, embeddings: Any, inputs: Any, targets: Any, rows: int) -> Any:
            outputs = self._applied(leaves, embeddings, inputs)
            each = jax.vmap(self._loss)(
                *jax.tree.map(lambda own: own[:, None], (outputs, *targets))
            )
            return (each * (jnp.arange(len(each)) < rows)).sum() / rows

        def gradients(bundles: Sequence[Bundle], rows: int, dense: Any, *by_row: Any) -> Any:
            """Of the mean over the first `rows`; the others are padding."""
            differentiated = jax.value_and_grad(loss, argnums=(0, 1))
            mean, (leaves, embedded) = differentiated(_views(bundles, dense), *by_row, rows)
            packed = {bundle.name: _packed(bundle, leaves) for bundle in bundles}
            return mean.astype(np.float32), packed, embedded

        return jax.jit(gradients, static_argnums=0)


class _Model(Model):
    def __init__(self, owner: Task, example: data.Batch, backend: Backend) -> None:
        self._task, self._backend, self._most_rows = owner, backend, 0
        self._slots = Slots(Design(example, backend, "float32", owner.width), linear=False)
        self.tables = list(self._slots.tables)

    def arrange(self, placement: Placement, lr_factor: float) -> dict[str, Any]:
        optimizer, structure = self._task.optimizer, self._task._structure
        if optimizer:
            bundles, dense = _tables(optimizer, structure, placement, "float32")
        else:
            bundles = bundled(structure.tensors("float32"), 1)
            dense = [bundle.plain_spec() for bundle in bundles]
        self.bundles, self.tables = tuple(bundles), [*dense, *self._slots.tables]
        self._bridge = Bridge(self._backend, placement.devices)
        return {}

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return {bundle.name: bundle.packed(named(self._task.params)) for bundle in self.bundles}

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def logits(self, params: Params, batch: data.Batch) -> Array:
        outputs = partial(self._task._outputs, self.bundles)
        return self._bridge.call(outputs, params.dense, *self._arguments(params, batch))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Array, dict[str, Array]]:
        xp = self._backend.xp
        if not (rows := len(batch)):
            return xp.zeros(()), {}
        # Each new shape would be compiled on the clock, so a short batch is padded.
        self._most_rows = most = max(self._most_rows, rows)
        by_row = [*self._arguments(params, batch), (task.targets_of(batch), batch.weights)]
        if rows < most:
            by_row = jax.tree.map(lambda part: part[xp.arange(most) % rows], by_row)
        gradients = partial(self._task._gradients, self.bundles, rows)
        loss, dense, embedded = self._bridge.call(gradients, params.dense, *by_row)
        return loss, dense | self._slots.backward(params, batch, embedded[:rows], xp.empty(0))

    def _arguments(self, params: Params, batch: data.Batch) -> tuple[Array, list[Array]]:
        xp = self._backend.xp
        embeddings = xp.empty((len(batch), self._slots.count, self._slots.width), np.float32)
        features = xp.empty(batch.dense.shape, np.float32)
        self._slots.forward(params, batch, embeddings, features, xp.empty(0))
        inputs = batch.arguments() if isinstance(batch, task.OwnRows) else [features]
        return embeddings, jax.tree.map(
            lambda own: own.astype(np.float32, copy=False) if own.dtype.kind == "f" else own, inputs
        )
