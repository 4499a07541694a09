"""What we use of PyTorch, JAX and Numba without their promise. A new version may break these."""

import re
from pathlib import Path

import jax
import numba
import numpy as np
import pytest
import torch
from jax.interpreters.partial_eval import dce_jaxpr

import psbench
from psbench_kernels.cpu import jit


def test_no_other_private_name_of_a_framework_is_used():
    sources = "".join(path.read_text() for path in Path(psbench.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\b(?:torch|jax|optax|numba)(?:\.\w+)*\._[A-Za-z][\w.]*", sources)) == {
        "torch._C.DisableTorchFunctionSubclass",
        "torch._C._current_graph_task_id",
        "torch._foreach_copy_",
        "torch.autograd.Variable._execution_engine.queue_callback",
        "torch.utils._pytree",
    }


def test_a_subclass_can_be_kept_from_seeing_operations():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise LookupError

    tensor = torch.ones(2).as_subclass(Refusing)
    with torch._C.DisableTorchFunctionSubclass():
        assert tensor.sum() == 2
    with pytest.raises(LookupError):
        tensor.sum()


def test_many_tensors_are_copied_and_mapped_at_once():
    targets = [torch.zeros(2), torch.zeros(1, 1)]
    torch._foreach_copy_(targets, [torch.ones(2), torch.full((1, 1), 2.0)])
    mapped = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, [targets, "x"])
    assert mapped == [[[1, 1], [[2]]], "x"]


def test_a_callback_runs_when_a_backward_pass_has_ended():
    weight, seen = torch.ones(1, requires_grad=True), []

    def in_pass(_):
        seen.append(torch._C._current_graph_task_id() >= 0)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(weight.grad))

    weight.register_hook(in_pass)
    (3 * weight).backward()
    assert (seen, torch._C._current_graph_task_id()) == ([True, 3], -1)


def test_hooks_lie_where_we_look_for_them():
    model = torch.nn.Linear(1, 1)
    number = model.register_forward_pre_hook(print, with_kwargs=True).id
    assert model._forward_pre_hooks[number] is print
    assert model._forward_pre_hooks_with_kwargs[number]
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    hooks = optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    assert list(hooks.values()) == [min, max]


def test_jax_says_which_inputs_an_output_needs():
    program = jax.make_jaxpr(lambda a, b: (a + 1, a * b))(1.0, 2.0).jaxpr
    assert dce_jaxpr(program, [True, False])[1] == [True, False]


def first(values):
    return values[0]


def copied(values):
    return values.copy()


inner = jit.kernel(first)


def outer(values):
    return inner(values)


def test_numba_may_compile_one_kernel_within_another():
    assert jit.kernel(outer)(np.ones(1, np.int8)) == 1


def test_numba_compiles_through_our_lock_and_without_reference_counts(monkeypatch):
    turns, alone_in = [], jit.alone_in
    monkeypatch.setattr(jit, "alone_in", lambda folder: turns.append(folder) or alone_in(folder))
    assert jit.kernel(first)(np.ones(1)) == 1
    assert turns == [jit.cache_folder()]
    with pytest.raises(numba.NumbaError, match=r"NRT|Only accept returning of array passed"):
        jit.kernel(copied)(np.ones(1))
