"""What lies between a perceptron's matrix products."""

from typing import Any

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel
from psbench_kernels.cpu.memory import address
from psbench_kernels.cpu.simd import across_row
from psbench_kernels.cpu.threads import by_rows


@across_row
def _bias_relu(at: Any, outputs: Any, bias: Any) -> None:
    outputs[at] = max(outputs[at] + bias[at], 0)


@by_rows("outputs")
@kernel
def bias_relu(outputs: Array, bias: Array) -> None:
    for i in range(len(outputs)):
        _bias_relu(len(bias), address(outputs, i), address(bias, 0))


@across_row
def _relu_backward(at: Any, outputs: Any, grads: Any) -> None:
    grads[at] -= grads[at] * (outputs[at] == 0)


@by_rows("outputs", "grads")
@kernel
def relu_backward(outputs: Array, grads: Array) -> None:
    for i in range(len(outputs)):
        _relu_backward(outputs.shape[1], address(outputs, i), address(grads, i))
