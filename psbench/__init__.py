"""Measure parameter servers, allreduce and Hogwild on one model, and train with the winner.

Public are these names, and those of psbench.torch, .jax, .thinc and .strategy. See docs/library.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from psbench.cluster.ending import end_all_ranks_until_wrapped
from psbench.errors import InputError, Preempted, PsbenchError, ServerDone

if TYPE_CHECKING:
    from psbench.library.arrays import ArrayWorker
    from psbench.library.reading import Data
    from psbench.library.serving import Predictor, load
    from psbench.library.worker import Worker
    from psbench.models.task import DataShape

__version__ = "0.1.0"
__all__ = [
    "ArrayWorker",
    "Data",
    "DataShape",
    "InputError",
    "Predictor",
    "Preempted",
    "PsbenchError",
    "ServerDone",
    "Worker",
    "load",
]

# Imported on first use, so that the command line starts quickly, and without MPI.
_HOMES = {
    "ArrayWorker": "library.arrays",
    "Data": "library.reading",
    "Predictor": "library.serving",
    "load": "library.serving",
    "Worker": "library.worker",
    "DataShape": "models.task",
}

end_all_ranks_until_wrapped()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"psbench has no {name!r}")
    return getattr(import_module(f"psbench.{_HOMES[name]}"), name)
