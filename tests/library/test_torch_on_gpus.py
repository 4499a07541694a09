"""Parameters on a GPU. In the simulator, tensors on the host stand for them."""

from unittest import mock

import pytest

from backends.cuda_twins import usable_device
from library.workers import on_workers
from psbench.errors import InputError
from psbench.strategies import STRATEGIES

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.mpi, pytest.mark.cuda]


@pytest.fixture
def gpu():
    """Its name for PyTorch, and the wrapper's keywords."""
    from numba import config

    usable_device()
    if not (config.ENABLE_CUDASIM or torch.cuda.is_available()):
        pytest.skip("this PyTorch has no CUDA")
    return ("cpu", {"device": "cuda-sim"}) if config.ENABLE_CUDASIM else ("cuda", {})


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_parameters_on_a_gpu_equal_one_process(cluster, gpu, strategy):
    from psbench.torch import DistributedOptimizer

    device, keywords = gpu

    def trained(wrap):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(5, 2, sparse=True), torch.nn.Linear(2, 1)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = wrap(torch.optim.Adagrad(model.parameters(), 0.1), model)
        for ids in torch.tensor([[0, 3, 3], [3, 1, 4]], device=device):
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
        getattr(optimizer, "close", tuple)()
        return model.state_dict(), optimizer.state_dict()["state"]

    ours = on_workers(
        trained,
        lambda plain, model: DistributedOptimizer(plain, model, strategy=strategy, **keywords),
    )
    if ours:
        torch.testing.assert_close(ours, trained(lambda plain, _: plain))


@pytest.mark.parametrize("strategy", ["allreduce", "ps-async"])
def test_more_parameters_make_the_host_wait_no_more_often(cluster, gpu, strategy):
    from psbench.torch import DistributedOptimizer, dense

    device, keywords = gpu

    def comparisons(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers))).to(device)
        model.register_parameter("unused", torch.nn.Parameter(torch.ones(1, device=device)))
        plain = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(plain, model, strategy=strategy, servers=1, **keywords)
        with mock.patch.object(dense, "same_bits", wraps=dense.same_bits) as compare:
            backend = type(optimizer._placement.backend)
            with mock.patch.object(
                backend, "to_host", autospec=True, side_effect=backend.to_host
            ) as read:
                model(torch.ones(1, 2, device=device)).sum().backward()
                optimizer.step()
        optimizer.close()
        return compare.call_count + read.call_count

    few, many = on_workers(comparisons, 1), on_workers(comparisons, 6)
    assert few is None or (cluster.size > 1) <= few == many <= 2


def test_an_edit_of_one_weight_and_of_one_gradient_is_still_seen(cluster, gpu):
    from psbench.torch import DistributedOptimizer

    device, keywords = gpu

    def trained(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).to(device)
        optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        model[0].bias.data[1] = 3
        model(torch.ones(1, 2, device=device)).sum().backward()
        model[1].weight.grad.data *= 2
        optimizer.step()
        getattr(optimizer, "close", tuple)()
        return model.state_dict()

    ours = on_workers(
        trained,
        lambda plain, model: DistributedOptimizer(plain, model, strategy="ps-sync", **keywords),
    )
    if ours:
        torch.testing.assert_close(ours, trained(lambda plain, _: plain))


def test_a_strategy_without_a_gpu_path_is_refused_by_name(cluster, monkeypatch):
    from numba import config

    from psbench.torch import DistributedOptimizer

    if not config.ENABLE_CUDASIM:
        pytest.skip("the simulator covers this")
    monkeypatch.setattr(STRATEGIES["ps-cached"], "runs_on_gpus", False)
    model = torch.nn.Linear(2, 1)
    plain = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(InputError, match="ps-cached has no GPU path"):
        DistributedOptimizer(plain, model, strategy="ps-cached", device="cuda-sim")
