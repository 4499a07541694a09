"""DeepCTR-Torch's DeepFM, as it is, from a file to an exported model.

pip install deepctr-torch
cd examples
mpirun -n 4 python -m psbench --model deepctr_deepfm:task --data clicks.csv
mpirun -n 4 python deepctr_deepfm.py clicks.csv ps-sync deepfm.safetensors
"""

import sys

import torch
from deepctr_torch.inputs import DenseFeat, SparseFeat
from deepctr_torch.models import DeepFM

import psbench
import psbench.torch


def build(shape: psbench.DataShape) -> tuple[DeepFM, torch.optim.Optimizer]:
    columns = [SparseFeat(f"C{n}", size, 16) for n, size in enumerate(shape.vocabulary_sizes)]
    columns += [DenseFeat(f"I{n}") for n in range(shape.dense_features)]
    model = DeepFM(
        columns, columns, dnn_hidden_units=(64, 32), dnn_dropout=0.1, device=shape.device
    )
    return model, torch.optim.Adagrad(model.parameters(), lr=0.02)


def matrix(batch: psbench.torch.Batch) -> torch.Tensor:
    """DeepCTR takes ids and numbers as one matrix of floats, which holds ids up to 2**24."""
    return torch.cat([batch.ids.float(), batch.dense], dim=1)


def loss(chances: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.binary_cross_entropy(chances[:, 0], labels)


def task(shape: psbench.DataShape) -> psbench.torch.Task:
    model, optimizer = build(shape)
    return psbench.torch.Task(model, optimizer=optimizer, inputs=matrix, loss=loss)


def main(path: str, strategy: str, out: str) -> None:
    data = psbench.Data(path)
    model, plain = build(data.shape)
    with psbench.torch.DistributedOptimizer(plain, model, strategy=strategy) as optimizer:
        own = psbench.torch.batches(data, 128, "train", optimizer.index, optimizer.workers)
        for batch, labels in own:
            optimizer.zero_grad()
            optimizer.samples = len(labels)
            loss(model(matrix(batch)), labels).backward()
            optimizer.step()
        optimizer.export(out)
    if optimizer.index == 0:
        served = psbench.torch.load_exported(build(data.shape)[0], out)
        batch, labels = next(psbench.torch.batches(data, 4096, "test"))
        print(f"log loss {loss(served(matrix(batch)), labels):.4f} from {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
