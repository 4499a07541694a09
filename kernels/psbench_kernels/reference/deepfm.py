"""DeepFM as a whole, which a backend may compute in a few passes."""

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array
from psbench_kernels.buffers import HasArrays
from psbench_kernels.reference.bags import interact, interact_backward, merge, pool
from psbench_kernels.reference.layers import bias_relu, relu_backward

HIDDEN, TOP = 64, 32  # the outputs of the first and the second layer

Bags = tuple[Array, Array | None, Array | None]  # inverse, offsets and values, as `pool` takes them


class Network:
    """It keeps from `forward` what the other two passes need."""

    def __init__(self, backend: HasArrays, dtype: DTypeLike, costs: Array, width: int) -> None:
        """`costs` has each slot's share of the work."""
        self._slots, self._width = len(costs), width

    def suits(self, offsets: Array | None, values: Array | None) -> bool:
        """Whether it can take such bags. Without offsets, each holds one key."""
        return True

    def forward(
        self, rows: Array, linear: Array, bags: Bags, features: Array, weights: Array
    ) -> None:
        """`weights` are flat, as `_layers` cuts them, and `linear` has one column.

        Without offsets, the inverse may be `[samples, slots]` in Fortran's order.
        """
        samples, bags = len(features), (bags[0].ravel(), *bags[1:])
        self._bags, self._features, self._weights = bags, features, weights
        first, bias, second, top_bias, head, of_features, logit_bias = self._layers(weights)
        self._pooled = np.empty((samples, self._slots, self._width), rows.dtype)
        self._sums = np.empty((samples, self._width), rows.dtype)
        terms = np.empty((samples, self._slots, 1), rows.dtype)
        pool(rows, *bags, self._pooled)
        pool(linear, *bags, terms)
        embedded = self._pooled.reshape(samples, self._slots * self._width)
        self._inputs = np.hstack([embedded, features])
        bias_relu(hidden := self._inputs @ first, bias)
        bias_relu(tops := hidden @ second, top_bias)
        self._hidden, self._tops = hidden, tops
        self._logits = terms.sum(axis=(1, 2)) + features @ of_features + tops @ head + logit_bias
        interact(self._pooled, self._sums, self._logits)

    def predict(self, logits: Array) -> None:
        logits[:] = self._logits

    def backward(
        self,
        labels: Array | None,
        logits: Array,
        logit_grads: Array,
        weight_grads: Array,
        row_grads: Array,
        linear_grads: Array,
    ) -> None:
        """Fill the logits and the gradients of the mean log loss. Without labels, it goes on from
        the `logit_grads` that are given."""
        self.predict(logits)
        if labels is not None:
            logit_grads[:] = (np.exp(-np.logaddexp(0, -logits)) - labels) / len(logits)
        (first, _, second, _, head, *_), pooled = self._layers(self._weights), self._pooled
        relu_backward(self._tops, tops := np.outer(logit_grads, head))
        relu_backward(self._hidden, hidden := tops @ second.T)
        grads = (
            *(self._inputs.T @ hidden, hidden.sum(axis=0), self._hidden.T @ tops, tops.sum(axis=0)),
            *(logit_grads @ self._tops, logit_grads @ self._features, logit_grads.sum()),
        )
        weight_grads[:] = np.concatenate(grads, axis=None)
        pooled_grads = (hidden @ first[: self._slots * self._width].T).reshape(pooled.shape)
        interact_backward(pooled, self._sums, logit_grads, pooled_grads)
        row_grads[:], linear_grads[:] = 0, 0
        merge(pooled_grads, *self._bags, 1.0, row_grads)
        by_bag = np.broadcast_to(logit_grads[:, None, None], (len(logits), self._slots, 1))
        merge(by_bag, *self._bags, 1.0, linear_grads)

    def _layers(self, weights: Array) -> list[Array]:
        features = self._features.shape[1]
        inputs = self._slots * self._width + features
        sizes = inputs * HIDDEN, HIDDEN, HIDDEN * TOP, TOP, TOP, features
        first, bias, second, *rest = np.split(weights, np.cumsum(sizes))
        return [first.reshape(inputs, HIDDEN), bias, second.reshape(HIDDEN, TOP), *rest]
