"""Ways to distribute training, and the one loop that trains under all of them."""

from psbench.strategies.allreduce import Allreduce
from psbench.strategies.downpour import Downpour
from psbench.strategies.geo import Geo
from psbench.strategies.heter import Heter
from psbench.strategies.hogwild import Hogwild
from psbench.strategies.hybrid import Hybrid
from psbench.strategies.parameter_server import (
    AsynchronousServer,
    BoundedServer,
    SynchronousServer,
)
from psbench.strategies.registry import Registry
from psbench.strategies.sharded import Sharded
from psbench.strategies.single import Single

STRATEGIES = Registry(
    {
        "single": Single,
        "allreduce": Allreduce,
        "hogwild": Hogwild,
        "ps-sync": SynchronousServer,
        "ps-ssp": BoundedServer,
        "ps-async": AsynchronousServer,
        "downpour": Downpour,
        "geo": Geo,
        "sharded": Sharded,
        "hybrid": Hybrid,
        "heter": Heter,
    }
)
