"""What stands in for a GPU and for CuPy with NUMBA_ENABLE_CUDASIM=1. A GPU run never imports it.

It ships because that variable lets users try `--device cuda` and `scripts/gpu-check` without a GPU.
"""
