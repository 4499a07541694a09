import gc

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


gc.set_threshold(100_000)  # as the command line does


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each measurement collects garbage, and would walk all that was imported or compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_data_cache(tmp_path_factory):
    """For the commands that tests launch, too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def cluster():
    from psbench.cluster.launch import start_mpi
    from psbench.cluster.topology import Cluster

    return Cluster.of(start_mpi(), timeout_s=120)


@pytest.fixture(scope="session")
def backend():
    from psbench.tables.backend import cpu_backend

    return cpu_backend()
