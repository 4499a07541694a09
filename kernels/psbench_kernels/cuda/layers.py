"""What lies between a perceptron's matrix products."""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.grids import over_cells
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel


@device_function
def relu(value: Any) -> Any:
    return np.float32(0) if value < np.float32(0) else value  # NaN stays


def bias_relu(outputs: Array, bias: Array) -> None:
    _bias_relu(over_cells(*outputs.shape), outputs, bias)


@Kernel
def _bias_relu(outputs: Array, bias: Array) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for unit in range(x, len(bias), x_step):
        for i in range(y, len(outputs), y_step):
            outputs[i, unit] = relu(outputs[i, unit] + bias[unit])


def relu_backward(outputs: Array, grads: Array) -> None:
    _relu_backward(over_cells(*outputs.shape), outputs, grads)


@Kernel
def _relu_backward(outputs: Array, grads: Array) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for unit in range(x, outputs.shape[1], x_step):
        for i in range(y, len(outputs), y_step):
            if outputs[i, unit] == np.float32(0):
                grads[i, unit] = np.float32(0)
