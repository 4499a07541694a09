"""Parameters on a GPU. In the simulator, tensors on the host stand for them."""

import pytest

from backends.cuda_twins import usable_device
from library.workers import on_workers
from psbench.errors import InputError
from psbench.strategies import STRATEGIES

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.mpi, pytest.mark.cuda]


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_parameters_on_a_gpu_equal_one_process(cluster, strategy):
    from numba import config

    from psbench.torch import DistributedOptimizer

    usable_device()
    if not (config.ENABLE_CUDASIM or torch.cuda.is_available()):
        pytest.skip("this PyTorch has no CUDA")
    device, keywords = ("cpu", {"device": "cuda-sim"}) if config.ENABLE_CUDASIM else ("cuda", {})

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
