"""DeepFM's two ends, which a backend may each compute in a pass or two.

Between them lie one matrix product and its gradients, which BLAS does.
"""

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array
from psbench_kernels.buffers import HasArrays
from psbench_kernels.reference.bags import interact, interact_backward, merge, pool
from psbench_kernels.reference.layers import bias_relu, relu_backward

HIDDEN, TOP = 64, 32  # the outputs of the first and the second layer

Bags = tuple[Array, Array | None, Array | None]  # inverse, offsets and values, as `pool` takes them


class FirstLayer:
    """All that DeepFM does with its rows. It keeps from `forward` what `backward` needs."""

    def __init__(self, backend: HasArrays, dtype: DTypeLike, slots: int, width: int) -> None:
        self._slots, self._width = slots, width

    def suits(self, offsets: Array | None, values: Array | None) -> bool:
        """Whether it can take such bags. Without offsets, each holds one key."""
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
        """Add the keys' `linear` weights, and the dot products of all pairs of slots, to `logits`.

        `hidden` holds the dense features' products, and becomes the layer's outputs. `weights` is
        `[slots * width, HIDDEN]`, and `linear` has one column.
        """
        samples = len(logits)
        self._bags, self._weights = bags, weights
        self._pooled = np.empty((samples, self._slots, self._width), rows.dtype)
        self._sums = np.empty((samples, self._width), rows.dtype)
        terms = np.empty((samples, self._slots, 1), rows.dtype)
        pool(rows, *bags, self._pooled)
        pool(linear, *bags, terms)
        logits += terms.sum(axis=(1, 2))
        interact(self._pooled, self._sums, logits)
        hidden += self._pooled.reshape(samples, len(weights)) @ weights
        bias_relu(hidden, bias)

    def backward(
        self,
        hidden_grads: Array,
        logit_grads: Array,
        weight_grads: Array,
        row_grads: Array,
        linear_grads: Array,
    ) -> None:
        """From the gradients before the ReLU, fill `weight_grads` and add to the last two."""
        pooled, samples = self._pooled, len(logit_grads)
        weight_grads[:] = pooled.reshape(samples, len(weight_grads)).T @ hidden_grads
        pooled_grads = (hidden_grads @ self._weights.T).reshape(pooled.shape)
        interact_backward(pooled, self._sums, logit_grads, pooled_grads)
        merge(pooled_grads, *self._bags, 1.0, row_grads)
        by_bag = np.broadcast_to(logit_grads[:, None, None], (samples, self._slots, 1))
        merge(by_bag, *self._bags, 1.0, linear_grads)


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
    """From the second layer's products to the logits, and the mean log loss's gradients back.

    `logits` holds the other terms, and gets the last. `tops` is replaced by its gradient.
    """
    outputs = tops.copy()
    bias_relu(outputs, bias)
    logits += outputs @ weights
    logit_grads[:] = (np.exp(-np.logaddexp(0, -logits)) - labels) / len(logits)
    tops[:] = np.outer(logit_grads, weights)
    relu_backward(outputs, tops)
    bias_grads[:], weight_grads[:] = tops.sum(axis=0), logit_grads @ outputs
    logit_bias_grad[:] = logit_grads.sum()
