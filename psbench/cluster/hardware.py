"""The description of a cluster that is simulated, as `--simulate` gives it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from psbench.cluster.cards import CARDS
from psbench.config import BITS_PER_S, SECONDS, choose, listed, quantity, whole_number
from psbench.errors import InputError, counted

MOST_RANKS = 1024
RANKS_A_GPU = 2  # unless the user says: one computes, and one can serve


class Handling(NamedTuple):
    """The CPU time that MPI takes for a message, at each of its two ends."""

    message_s: float
    byte_s: float

    def of(self, size_bytes: Any, messages: Any = 1) -> Any:
        return messages * self.message_s + size_bytes * self.byte_s


# From scripts/message-costs: the geometric mean of two machines, which differed by 3 to 4 times.
# RDMA is taken to cost what a copy does.
SHARED_MEMORY = Handling(2e-6, 0.09e-9)
PROTOCOLS = {"tcp": Handling(7e-6, 0.37e-9), "rdma": SHARED_MEMORY}


def _factor(what: str, text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,4}\.?[0-9]{1,6}", text) or not 0.001 <= float(text) <= 1000:
        raise InputError(f"{what} has {text!r}. Give a factor from 0.001 to 1000.")
    return float(text)


_READERS: dict[str, Callable[[str, str], Any]] = {
    "nodes": partial(whole_number, least=1, most=MOST_RANKS),
    "ranks_per_node": partial(whole_number, least=1, most=MOST_RANKS),
    "spare_nodes": partial(whole_number, least=0, most=MOST_RANKS),
    "gpus_per_node": partial(whole_number, least=0, most=64),
    "gpu": partial(choose, known=CARDS),
    "step": partial(quantity, units=SECONDS),
    "profile": lambda what, text: text,
    "bandwidth": partial(quantity, units=BITS_PER_S),
    "latency": partial(quantity, units=SECONDS),
    "jitter": partial(quantity, units=SECONDS),
    "switch": partial(quantity, units=BITS_PER_S),
    "protocol": partial(choose, known=PROTOCOLS),
    "speed": _factor,
    "shared_cores": partial(whole_number, least=1, most=MOST_RANKS),
    "schedule": partial(whole_number, least=0, most=10**9 - 1),
}
KEYS = tuple(_READERS)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Equal nodes, each with one full-duplex link to a switch. Times are in seconds."""

    nodes: int = 1
    ranks_per_node: int = 1
    spare_nodes: int = 0  # further nodes, which only servers can use
    gpus_per_node: int = 0  # of the nodes that are not spare
    gpu: str = "a100"
    step: float | None = None  # the model's time for a batch on that GPU, if it is known
    profile: str | None = None  # a file of `psbench comm`, which replaces the next two
    bandwidth: float = 25e9  # bits a second, in each direction of a link
    latency: float = 20e-6  # one way
    jitter: float = 0.0  # the most by which a message is later still
    switch: float = math.inf  # bits a second, of all links together
    protocol: str = "tcp"
    speed: float = 1.0  # of a core, in cores of this machine
    shared_cores: int | None = None  # of all ranks together; otherwise each has its own
    schedule: int | None = None  # a seed that decides every cost and delay, in place of the above
    # Only `predict` sets these.
    cores_per_node: int | None = None  # if there are fewer than ranks
    scale: int = 1  # each array stands for one that is so many times as large

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        values: dict[str, Any] = {}
        for item in listed(text) or [""]:
            key, equals, value = item.partition("=")
            if not equals:
                raise InputError(
                    f"--simulate has {item!r}. Give KEY=VALUE with commas between, such as "
                    "nodes=16,ranks-per-node=4,bandwidth=25gbit,latency=20us."
                )
            if (name := _name(key)) in values:
                raise InputError(f"--simulate gives {key.strip()} twice. Remove one.")
            values[name] = _READERS[name](f"--simulate {key.strip()}", value.strip())
        if "profile" in values and values.keys() & {"bandwidth", "latency"}:
            raise InputError("the profile of --simulate has a bandwidth and a latency: drop yours.")
        if values.keys() & {"gpu", "step"} and not values.get("gpus_per_node"):
            raise InputError("--simulate describes a GPU, but has none: add gpus-per-node.")
        # A rank for each GPU, and as many that can serve.
        values.setdefault("ranks_per_node", RANKS_A_GPU * values.get("gpus_per_node", 0) or 1)
        return cls(**values)

    def __post_init__(self) -> None:
        if not (self.bandwidth and self.switch):
            raise InputError("the bandwidth and the switch of --simulate must be above 0.")
        if self.gpus_per_node > self.ranks_per_node:
            raise InputError("each GPU of --simulate needs a rank: raise ranks-per-node.")

    @property
    def pooled_cores(self) -> int | None:
        """That all ranks share, unless each has its own."""
        if self.cores_per_node and self.cores_per_node < self.ranks_per_node:
            return self.cores_per_node * (self.nodes + self.spare_nodes)
        return self.shared_cores

    @property
    def ranks(self) -> int:
        return (self.nodes + self.spare_nodes) * self.ranks_per_node

    def network(self) -> str | None:
        """In words, if there is one."""
        if self.nodes + self.spare_nodes == 1:
            return None
        parts = {
            f"{self.bandwidth / 1e9:g} Gbit/s": not self.profile,
            f"{self.latency * 1e6:g} µs": not self.profile,
            f"as measured in {self.profile}": self.profile,
            f"{self.jitter * 1e6:g} µs of jitter": self.jitter,
            f"a switch of {self.switch / 1e9:g} Gbit/s": self.switch < math.inf,
            "RDMA": self.protocol == "rdma",
            counted(self.spare_nodes, "spare node"): self.spare_nodes,
        }
        return ", ".join(words for words, applies in parts.items() if applies)


def hardware_of(simulate: str | None) -> Hardware | None:
    """From the option's value, which may be absent or none."""
    if simulate is None or simulate.strip().lower() == "none":
        return None
    return Hardware.parse(simulate)


def with_keys(text: str, keys: dict[str, Any]) -> str:
    """A text for `--simulate`, with these keys in place of any that it had."""
    kept = [item for item in listed(text) if _name(item.partition("=")[0]) not in keys]
    return ",".join([*kept, *(f"{name.replace('_', '-')}={keys[name]}" for name in keys)])


def number_or_text(value: str) -> float | str:
    """A key's value as a sweep names it. Only numbers can be plotted against."""
    if re.fullmatch(r"[0-9]{1,9}", value):
        return int(value)
    return float(value) if re.fullmatch(r"[0-9]{0,9}\.[0-9]{1,3}", value) else value.strip().lower()


def _name(key: str) -> str:
    return choose("key of --simulate", key.replace("-", "_"), KEYS)
