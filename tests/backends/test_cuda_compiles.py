"""Every CUDA kernel as a GPU would get it. These tests need no GPU, and the simulator off."""

import functools
import importlib
import pkgutil
import re
import struct
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from psbench_kernels.buffers import Padded
from psbench_kernels.reference.compression import SCRATCH

twins = pytest.importorskip("psbench_kernels.cuda", exc_type=ImportError)
if twins.jit.SIMULATED:
    pytest.skip("the simulator compiles nothing", allow_module_level=True)
compiler = importlib.import_module("psbench_kernels.cuda.compiler")
Kernel = twins.kernel.Kernel

pytestmark = pytest.mark.cuda_compile
CAPABILITIES = [(8, 0), (9, 0)]


class Addressed(np.ndarray):
    """A NumPy array that tells its address as CuPy's do."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


def array(dtype, *shape):
    return np.zeros(shape, dtype).view(Addressed)


def call_every_twin(real, gap):
    keys, numbers, count = array(np.uint64, 4), array(np.int64, 4), array(np.int64, 1)
    inverse, index = array(np.int32, 4), array(np.uint64, 8, 2)
    rows, bags = array(real, 4, 2 + gap)[:, :2], array(real, 2, 2 + gap, 2)[:, :2]
    logits = array(real, 2)
    twins.deduplicate(keys, inverse, keys, inverse, count)
    twins.split_by_shard(keys, count, inverse, inverse, keys, count)
    twins.find(index, keys, numbers)
    for limit in (None, count):
        twins.find_or_insert(index, count, rows, keys, limit, numbers, 2, np.uint64(1), 0.1)
    twins.reindex(index, index)
    twins.gather(rows, numbers, rows)
    for offsets, values in ((None, None), (numbers, array(np.float32, 4))):
        twins.pool(rows, inverse, offsets, values, bags)
        twins.merge(bags, inverse, offsets, values, 0.5, rows)
    call_deepfm(real)
    call_padding(real)
    twins.bias_relu(rows, logits)
    twins.relu_backward(rows, rows)
    twins.interact(bags, rows, logits)
    twins.interact_backward(bags, rows, logits, bags)
    for rule, terms in {"sgd": 2, "momentum": 3, "adagrad": 3, "adam": 5, "ftrl": 5}.items():
        getattr(twins, rule)(rows, numbers, rows, *[0.5] * terms)
    twins.ctr_push(rows, numbers, rows, *[0.5] * 7)
    for width in (2, 5000):
        twins.rowwise_adagrad(rows, numbers, array(real, 4, width), 0.5, 0.1, 1e-8)
    call_cache_twins(real)
    call_compression_twins(gap)


def call_deepfm(real):
    vector, matrix, places = array(real, 2), array(real, 2, 2), array(np.int32, 4)
    inputs, padded = array(real, 2, 8)[:, :5], Padded(matrix, array(np.int64, 1))
    for bags in ((places, None, None), (places, array(np.int64, 4), array(np.float32, 4))):
        twins.deepfm.look_up(
            padded, 0, bags, matrix, vector, inputs, matrix, vector, places, vector
        )
        twins.deepfm.merge(matrix, inputs, matrix, vector, matrix, 0, bags, places, padded)
    for unit in (None, (0.5, 2.0)):
        twins.deepfm.upper(matrix, matrix, vector, array(np.float32, 2), unit, *[vector] * 3)


def call_padding(real):
    rows, count, labels = array(real, 2, 2), array(np.int64, 1), array(np.float32, 2)
    numbers, dense = Padded(array(np.int64, 2), count), array(np.float32, 2, 2)
    twins.padding.clear(Padded(rows, count))
    twins.padding.mark(array(np.uint8, 2), numbers)
    twins.padding.copy(labels, labels)
    twins.padding.stage(labels, dense, 2, (labels, dense, count))
    twins.gather(rows, numbers, rows)
    twins.adagrad(rows, numbers, rows, 0.5, 0.5, 0.5)


def call_cache_twins(real):
    keys, slots, uses = array(np.uint64, 4), array(np.int64, 4), array(np.int32, 4)
    ring, rows = (keys, array(np.uint8, 4), uses), array(real, 4, 2)
    twins.cache_find(ring, keys, 0, 1, slots, slots, keys, slots)
    twins.cache_fill(rows, uses, slots, rows)
    twins.cache_commit(ring, keys, uses, 0, 1, 2, slots, uses, slots, slots, slots)
    twins.cache_leave(ring, rows, keys, rows, slots, keys, rows)
    twins.cache_enter(ring, rows, rows, 0, slots, keys, uses, rows, rows)


def call_compression_twins(gap):
    values, payload, scratch = array(np.float32, 4), array(np.uint8, 32), array(np.int64, SCRATCH)
    twins.encode_fp16(values, scratch, payload)
    twins.decode_fp16(payload, values)
    twins.encode_bf16(values, payload)
    twins.decode_bf16(payload, values)
    twins.encode_nonzeros(values, scratch, payload)
    twins.decode_nonzeros(payload, scratch, values)
    grads = array(np.float32, 2, 2 + gap)[:, :2]
    twins.keep_largest(grads, grads, 1, array(np.int32, 4), scratch)


def launches(real, gap=0):
    """What the twins would launch: the parameters for each kernel and kinds of argument."""
    found = {}

    def record(kernel, grid, *args):
        parameters = []
        kinds = compiler.flatten(Addressed, args, parameters)
        found[kernel.function, kinds] = b"".join(parameters)

    with mock.patch.object(Kernel, "__call__", record):
        call_every_twin(real, gap)
    return found


SINGLE = launches(np.float32) | launches(np.float32, gap=1)
ALL = SINGLE | launches(np.float64)


def over(cases):
    names = [f"{case[0].__name__}-{'single' if case in SINGLE else 'double'}" for case in cases]
    return pytest.mark.parametrize(("function", "kinds"), list(cases), ids=names)


@functools.cache
def ptx(function, kinds):
    """For the oldest target, which assembles for all. Numba would ask the GPU for it."""
    gpu = SimpleNamespace(compute_capability=min(CAPABILITIES))
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=gpu):
        return compiler.to_ptx(function, kinds, min(CAPABILITIES))


def test_every_kernel_is_covered():
    declared = set()
    for module in pkgutil.iter_modules(twins.__path__, "psbench_kernels.cuda."):
        if module.name.endswith((".blas", ".clock", ".device", ".gpu")):
            continue  # these declare none, and need CuPy
        members = vars(importlib.import_module(module.name)).values()
        declared |= {member.function for member in members if isinstance(member, Kernel)}
    assert declared == {function for function, _ in SINGLE}
    assert len({function.__name__ for function in declared}) == len(declared)


@pytest.mark.parametrize("cc", CAPABILITIES, ids=["sm_80", "sm_90"])
@over(ALL)
def test_compiles_without_spills(function, kinds, cc):
    cubin, report = compiler.to_cubin(ptx(function, kinds), cc)
    assert function.__name__.encode() + b"\0" in cubin
    slow_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert set(slow_bytes) == {"0"}, report


@over(SINGLE)
def test_float32_needs_no_float64(function, kinds):
    assert not re.findall(r".*\.f64.*", ptx(function, kinds))


@over(ALL)
def test_parameters_are_those_that_the_code_takes(function, kinds):
    declared, _ = re.findall(r"\.entry \w+\((.*?)\)", ptx(function, kinds), re.DOTALL)
    taken = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
    assert max(taken) == 8
    assert len(ALL[function, kinds]) == compiler.table_bytes(kinds) == 8 * len(taken)


def test_an_array_is_passed_in_the_order_of_numbas_fields():
    from numba.cuda.descriptor import cuda_target

    view, parameters = array(np.float32, 6, 7)[1:, 2:5], []
    compiler.flatten(Addressed, (view,), parameters)
    values = {"nitems": [15], "itemsize": [4], "data": [view.ctypes.data]}
    values |= {"shape": [5, 3], "strides": [28, 4], "meminfo": [0], "parent": [0]}
    kind = twins.jit.cuda.types.float32[:, :]
    model = cuda_target.target_context.data_model_manager[kind]
    fields = sorted(values, key=model.get_field_position)
    assert list(struct.unpack("9q", *parameters)) == [
        value for name in fields for value in values[name]
    ]


@pytest.mark.parametrize("arg", [np.zeros(3), 0.5, (0.5,)])
def test_host_arrays_and_python_floats_are_refused(arg):
    with pytest.raises(TypeError, match="device arrays"):
        compiler.flatten(Addressed, (arg,), [])
