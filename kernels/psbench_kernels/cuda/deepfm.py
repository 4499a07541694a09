"""DeepFM's two ends in few launches, because the host takes longer over one than the GPU does."""

import math

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array
from psbench_kernels.buffers import Buffer, HasArrays
from psbench_kernels.cuda.bags import bag_start, interact_backward, merge, weighted
from psbench_kernels.cuda.grids import over_cells, over_items
from psbench_kernels.cuda.jit import cuda
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.layers import relu
from psbench_kernels.reference.deepfm import Bags

_ZERO, _ONE = np.float32(0), np.float32(1)  # they take the precision of what they meet
_SAMPLES_A_THREAD = 16  # that it sums in registers, before an atomic


class FirstLayer:
    def __init__(self, backend: HasArrays, dtype: DTypeLike, slots: int, width: int) -> None:
        self._xp, self._slots, self._width = backend.xp, slots, width
        self._buffers = [Buffer(backend, dtype) for _ in range(3)]

    def suits(self, offsets: Array | None, values: Array | None) -> bool:
        return True

    def forward(
        self,
        rows: Array,
        linear: Array,
        bags: Bags,
        weights: Array,
        bias: Array,
        hidden: Array,
        logits: Array,
    ) -> None:
        samples, (pooled, sums, scratch) = len(logits), self._buffers
        self._bags, self._weights = bags, weights
        self._pooled = pooled.empty(samples, self._slots, self._width)
        self._sums = sums.empty(samples, self._width)
        even_size = len(bags[0]) // max(samples * self._slots, 1)
        grid = over_cells(samples, self._width)
        _pool_and_interact(grid, rows, linear, *bags, even_size, self._pooled, self._sums, logits)
        products = scratch.empty(*hidden.shape)
        self._xp.matmul(self._pooled.reshape(samples, len(weights)), weights, out=products)
        _add_bias_relu(over_cells(*hidden.shape), hidden, products, bias)

    def backward(
        self,
        hidden_grads: Array,
        logit_grads: Array,
        weight_grads: Array,
        row_grads: Array,
        linear_grads: Array,
    ) -> None:
        xp, pooled, samples = self._xp, self._pooled, len(logit_grads)
        flat = pooled.reshape(samples, len(weight_grads))
        xp.matmul(flat.T, hidden_grads, out=weight_grads)
        flat_grads = self._buffers[-1].empty(*flat.shape)
        xp.matmul(hidden_grads, self._weights.T, out=flat_grads)
        pooled_grads = flat_grads.reshape(pooled.shape)
        interact_backward(pooled, self._sums, logit_grads, pooled_grads)
        merge(pooled_grads, *self._bags, 1.0, row_grads)
        # A view with a value for each bag: a thread to each sample would leave most of a GPU idle.
        by_bag = xp.broadcast_to(logit_grads.reshape(samples, 1, 1), (samples, self._slots, 1))
        merge(by_bag, *self._bags, 1.0, linear_grads)


@Kernel
def _pool_and_interact(
    rows: Array,
    linear: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    even_size: int,
    pooled: Array,
    sums: Array,
    logits: Array,
) -> None:
    samples, slots, width = pooled.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, width, x_step):
        for sample in range(y, samples, y_step):
            before = term = _ZERO
            for slot in range(slots):
                bag, total = sample * slots + slot, _ZERO
                end = bag_start(offsets, bag + 1, even_size)
                for i in range(bag_start(offsets, bag, even_size), end):
                    total += weighted(rows[inverse[i], column], values, i)
                    if column == 0:
                        term += weighted(linear[inverse[i], 0], values, i)
                pooled[sample, slot, column] = total
                term += total * before
                before += total
            sums[sample, column] = before
            cuda.atomic.add(logits, sample, term)


@Kernel
def _add_bias_relu(outputs: Array, products: Array, bias: Array) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for unit in range(x, len(bias), x_step):
        for i in range(y, len(outputs), y_step):
            outputs[i, unit] = relu(outputs[i, unit] + products[i, unit] + bias[unit])


def head(
    tops: Array,
    bias: Array,
    weights: Array,
    logits: Array,
    labels: Array,
    logit_grads: Array,
    bias_grads: Array,
    weight_grads: Array,
    logit_bias_grad: Array,
) -> None:
    samples, units = tops.shape
    share = logits.dtype.type(1 / max(samples, 1))
    sums = bias_grads, weight_grads, logit_bias_grad
    grid = over_items(max(samples, units))
    _head_forward(grid, tops, bias, weights, logits, labels, share, logit_grads, *sums)
    grid = over_cells(samples, units, _SAMPLES_A_THREAD)
    _head_backward(grid, tops, bias, weights, logit_grads, *sums)


@Kernel
def _head_forward(
    tops: Array,
    bias: Array,
    weights: Array,
    logits: Array,
    labels: Array,
    share: float,
    logit_grads: Array,
    bias_grads: Array,
    weight_grads: Array,
    logit_bias_grad: Array,
) -> None:
    """It also clears the sums of the way back, which spares a launch for each."""
    if cuda.grid(1) == 0:
        logit_bias_grad[0] = _ZERO
    for unit in range(cuda.grid(1), len(bias), cuda.gridsize(1)):
        bias_grads[unit] = weight_grads[unit] = _ZERO
    for sample in range(cuda.grid(1), len(logits), cuda.gridsize(1)):
        logit = logits[sample]
        for unit in range(len(bias)):
            logit += relu(tops[sample, unit] + bias[unit]) * weights[unit]
        small = logits.dtype.type(math.exp(-abs(logit)))
        chance = (_ONE if logit > _ZERO else small) / (_ONE + small)
        logits[sample], logit_grads[sample] = logit, (chance - labels[sample]) * share


@Kernel
def _head_backward(
    tops: Array,
    bias: Array,
    weights: Array,
    logit_grads: Array,
    bias_grads: Array,
    weight_grads: Array,
    logit_bias_grad: Array,
) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for unit in range(x, len(bias), x_step):
        bias_sum = weight_sum = logit_sum = _ZERO
        for sample in range(y, len(logit_grads), y_step):
            output, grad = relu(tops[sample, unit] + bias[unit]), logit_grads[sample]
            tops[sample, unit] = upstream = _ZERO if output == _ZERO else grad * weights[unit]
            bias_sum += upstream
            weight_sum += output * grad
            logit_sum += grad
        cuda.atomic.add(bias_grads, unit, bias_sum)
        cuda.atomic.add(weight_grads, unit, weight_sum)
        if unit == 0:
            cuda.atomic.add(logit_bias_grad, 0, logit_sum)
