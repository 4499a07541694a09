"""Kernels for sparse training.

`reference` defines each kernel in NumPy. `cpu` holds a tuned twin of each, with the same name
and signature. Kernels take whole batches and write into arrays that the caller owns.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
