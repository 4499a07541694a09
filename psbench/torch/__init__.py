"""PyTorch: wrap the optimizer, name the strategy."""

from psbench.torch.batch import Batch, batches
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.exporting import load_exported
from psbench.torch.optimizer import DistributedOptimizer
from psbench.torch.task import Task

__all__ = ["Batch", "DistributedOptimizer", "EmbeddingBag", "Task", "batches", "load_exported"]
