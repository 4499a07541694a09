"""Everything that is measured, the settings that each side may choose from, and the ratios."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import foreign
import limits
import ours
from job import BATCH, Job, Setting
from outcome import Outcome

SAMPLES = 384 * BATCH
PEER_TRIAL_SAMPLES = 72 * BATCH  # like a whole run of psbench, that takes about a second


@dataclass(frozen=True)
class Side:
    title: str
    measure: Callable[[Job, list[Setting]], list[Outcome]]
    candidates: list[Setting]
    trial_samples: int = SAMPLES
    workload: str = "ctr"


def strategy(name: str, candidates: list[Setting], note: str = "") -> Side:
    return Side(f"`{name}`{note}", partial(ours.train, name), candidates)


def peer(title: str, script: str, candidates: list[Setting], environment: str = "torch") -> Side:
    return Side(title, partial(foreign.train, environment, script), candidates, PEER_TRIAL_SAMPLES)


def on_sparse(title: str, measure: Callable[..., list[Outcome]], setting: Setting) -> Side:
    return Side(title, measure, [setting], workload="sparse")


def alone(title: str, measure: Callable[[Job], Outcome]) -> Side:
    return Side(title, lambda job, _: [measure(job)], [{"threads": 1}])


_RANKS = [{"ranks": count} for count in (2, 4)]
_WORKERS = [{"workers": count} for count in (2, 4)]
_SERVED = [{"ranks": ranks, "servers": n} for ranks, n in ((3, 1), (4, 1), (4, 2), (8, 2))]
_EIGHT = [{"ranks": 8, "servers": 2}]
_LOGISTIC = {"ranks": 1, "model": "logistic"}
_VOWPAL = partial(foreign.train, "vowpal", "vowpal_wabbit.py")

SIDES = {
    "single": strategy("single", [{"ranks": 1}]),
    "allreduce": strategy("allreduce", _RANKS),
    "hogwild": strategy("hogwild", _RANKS),
    "sharded": strategy("sharded", _RANKS),
    "ps-sync": strategy("ps-sync", _SERVED),
    "downpour": strategy("downpour", _SERVED),
    "single-1": strategy("single", [{"ranks": 1, "cores": 1}], ", one core"),
    "hogwild-2": strategy("hogwild", [{"ranks": 2}], ", 2 ranks"),
    "ps-async-8": strategy("ps-async", _EIGHT, ", 8 ranks"),
    "ps-sync-8": strategy("ps-sync", _EIGHT, ", 8 ranks"),
    "downpour-8": strategy("downpour", _EIGHT, ", 8 ranks"),
    "torch": peer(
        "PyTorch, sparse embeddings",
        "torch_single.py",
        [{"threads": n, "by_index": by_index} for n in (1, 2) for by_index in (False, True)],
    ),
    "torch-ddp": peer("PyTorch DistributedDataParallel, gloo", "torch_ddp.py", _WORKERS),
    "torch-hogwild": peer("PyTorch with shared memory", "torch_hogwild.py", _WORKERS),
    "torchrec": peer("TorchRec, gloo", "torchrec_sharded.py", _WORKERS),
    "ray": peer("a Ray actor parameter server", "ray_server.py", _WORKERS),
    "paddle": peer(
        "Paddle Fleet, asynchronous",
        "paddle_fleet.py",
        [{"workers": 2, "threads": n} for n in (1, 2)],
        environment="paddle",
    ),
    "fbgemm": peer(
        "FBGEMM's CPU table-batched embedding",
        "fbgemm_tables.py",
        [{"threads": n, "table_per_slot": split} for n in (1, 2) for split in (False, True)],
    ),
    "logistic": on_sparse(
        "`single`, `logistic`, from its cache", partial(ours.train, "single"), _LOGISTIC
    ),
    "logistic-text": on_sparse(
        "`single`, `logistic`, from text", ours.convert_and_train, _LOGISTIC
    ),
    "vowpal": on_sparse("Vowpal Wabbit, from its cache", _VOWPAL, {"cached": True}),
    "vowpal-text": on_sparse("Vowpal Wabbit, from text", _VOWPAL, {"cached": False}),
    "kernels": alone("lookup, merge and AdaGrad kernels", limits.kernels),
    "products": alone("its matrix products alone", limits.matrix_products),
    "copy": alone("a copy of memory", limits.memory_copy),
    "push-pull": Side(
        "dense push and pull, 16 MB", partial(ours.push_and_pull, "psbench"), [{"ranks": 2}]
    ),
    "mpi": Side(
        "plain MPI moving the same bytes", partial(ours.push_and_pull, "mpi"), [{"ranks": 2}]
    ),
}


@dataclass(frozen=True)
class Row:
    ours: str
    other: str
    aim: float | None = None
    quantity: str = "samples_per_s"


ROWS = {
    "single": Row("single", "torch", 4.5),
    "allreduce": Row("allreduce", "torch-ddp", 4.5),
    "hogwild": Row("hogwild", "torch-hogwild", 3.7),
    "sharded": Row("sharded", "torchrec", 5.5),
    "ps-sync": Row("ps-sync", "ray", 5),
    "downpour": Row("downpour", "paddle", 4),
    "logistic": Row("logistic", "vowpal", 1.5),
    "logistic-text": Row("logistic-text", "vowpal-text"),
    "kernels": Row("kernels", "fbgemm", 3),
    "bandwidth": Row("kernels", "copy", quantity="bytes_per_s"),
    "transport": Row("push-pull", "mpi", 0.85, "bytes_per_s"),
    "products": Row("single-1", "products", 0.6),
    "threads": Row("single", "single-1", 1.7),
    "two-cores": Row("hogwild-2", "single-1", 1.8),
    "async-8": Row("ps-async-8", "hogwild-2", 0.8),
    "sync-8": Row("ps-sync-8", "hogwild-2"),
    "downpour-8": Row("downpour-8", "ps-async-8"),
}
