"""For writing a strategy of your own. docs/library.md explains these names."""

from psbench.errors import CannotRunError
from psbench.library.conformance import check_strategy
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Contents, Params, Push
from psbench.tables.store import Holding, Store

__all__ = [
    "STRATEGIES",
    "CannotRunError",
    "Contents",
    "Holding",
    "Job",
    "Params",
    "Push",
    "Store",
    "Strategy",
    "check_strategy",
]
