"""PyTorch: wrap the optimizer, name the strategy."""

from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.optimizer import DistributedOptimizer
from psbench.torch.task import Batch, Task

__all__ = ["Batch", "DistributedOptimizer", "EmbeddingBag", "Task"]
