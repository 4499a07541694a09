"""What lies between a perceptron's matrix products. Both work in place on `[samples, units]`."""

import numpy as np

from psbench_kernels import Array


def bias_relu(outputs: Array, bias: Array) -> None:
    np.maximum(outputs + bias, 0, out=outputs)


def relu_backward(outputs: Array, grads: Array) -> None:
    """Zero the gradient of each output that `bias_relu` cut off."""
    grads *= outputs != 0
