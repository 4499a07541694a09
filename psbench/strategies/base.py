"""What every strategy offers the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from psbench.cluster.codecs import CODECS, Codec
from psbench.cluster.devices import Devices
from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.cluster.roles import Roles, all_workers
from psbench.cluster.topology import Cluster, Team
from psbench.cluster.transport import Transport
from psbench.config import Settings, compression, listed
from psbench.errors import InputError
from psbench.ps.server import Server
from psbench.strategies.topk import TopK
from psbench.tables.backend import Backend
from psbench.tables.clipping import clip_factor, squares
from psbench.tables.spec import Contents, Params, Push, TableSpec
from psbench.tables.store import Holding
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Job:
    """One training, as one rank sees it."""

    team: Team
    tables: Sequence[TableSpec]
    initial: Mapping[str, Array]  # dense weights on the host; only the first worker's are used
    backend: Backend
    settings: Settings
    devices: Devices = field(default_factory=Devices)
    meter: Meter = field(default_factory=Meter)
    terms: tuple[float, ...] = ()  # a framework's hyperparameters, which travel with each push
    clip_norm: float | None = None  # the limit on the norm of an update's gradient
    overlap: bool = False  # whether workers will call `send_ahead`
    piecemeal: bool = False  # whether a step needs only the dense tables that it pushed anew

    def transport(self, group: Group | None, collective: bool = False) -> Transport:
        assert group is not None
        transport = self.devices.transport(group, self.meter, self.backend, collective)
        transport.one_rank_a_node = all(len(node) == 1 for node in self.team.worker_nodes)
        return transport

    def codecs(self) -> dict[str, Codec]:
        """For each table's gradients, if they are compressed."""
        method, _ = compression(self.settings.compress)
        return {table.name: CODECS[method](table.counts) for table in self.tables} if method else {}


class Turn(NamedTuple):
    """A worker's next batch is this part of this update's samples, counted since the last flush."""

    update: int
    part: int = 0
    parts: int = 1


def _parsed(text: str, like: Any) -> Any:
    return {"true": True, "false": False}[text.lower()] if type(like) is bool else type(like)(text)


class Strategy(ABC):
    """Decides where parameters live, what travels, and who waits for whom.

    An instance lives on each worker. It sees named tables and keys, never a batch or a model.
    """

    # Whether all workers' steps make one update. If so, it must equal serial training.
    synchronous: ClassVar[bool]
    # Whether updates of one weight may overwrite each other.
    racy: ClassVar[bool] = False
    crosses_nodes: ClassVar[bool] = True
    sends_gradients: ClassVar[bool] = True
    runs_on_gpus: ClassVar[bool] = True
    uses_collectives: ClassVar[bool] = False
    # Options of its own, with their defaults. An instance finds the user's values in `options`.
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def options_from(cls, text: str | None) -> dict[str, Any]:
        """The defaults, under any NAME=VALUE in `text` that is meant for this strategy."""
        options = dict(cls.defaults)
        for name, _, value in (option.partition("=") for option in listed(text or "")):
            if (name := name.strip()) in options:
                try:
                    options[name] = _parsed(value.strip(), like=options[name])
                except (ValueError, KeyError):
                    raise InputError(
                        f"the option {name} is {value!r}, but needs a value like {options[name]!r}."
                    ) from None
        return options

    @classmethod
    def clips_mean(cls, tables: Sequence[TableSpec]) -> bool:
        """Whether it applies a job's `clip_norm` to the mean of all workers' gradients."""
        return False

    @classmethod
    def roles(cls, cluster: Cluster, settings: Settings) -> Roles:
        """Raises CannotRunError, with the reason, on a cluster where it cannot run."""
        return all_workers(cluster.nodes)

    @classmethod
    def lead_bound(cls, settings: Settings) -> int | None:
        """By how many steps a worker may lead the slowest, if that is limited."""
        return 0 if cls.synchronous else None

    @classmethod
    def server(cls, job: Job) -> Server:
        """What the server ranks run, for a strategy whose roles have any."""
        raise NotImplementedError

    def __init__(self, job: Job) -> None:
        assert job.team.workers is not None
        self.workers: Group = job.team.workers
        self.backend, self.meter = job.backend, job.meter
        self.holding: Holding | None = None  # the tables or shards that this worker holds
        self.lr_scale = 1.0  # a schedule sets it before a step ends
        self.terms = job.terms  # likewise
        self.options = self.options_from(job.settings.strategy_options)
        self._marks = {table.name: table.marks for table in job.tables}
        self._own_clip_norm = None if self.clips_mean(job.tables) else job.clip_norm
        self.pass_steps = 0  # how many steps' keys it wants announced at a time
        _, share = compression(job.settings.compress)
        self._top_k = (
            TopK(job.tables, job.backend, share) if share and self.sends_gradients else None
        )
        self._pulled: dict[str, Array] = {}
        self._grads: dict[str, Array] = {}
        self._samples = self._turns = 0

    def next_turn(self) -> Turn:
        self._turns += 1
        return Turn(self._turns - 1, self.workers.rank, self.workers.size)

    def announce(self, coming: Sequence[Mapping[str, Array]]) -> None:  # noqa: B027 (optional)
        """The keys of this worker's next steps."""

    def pull(self, keys: Mapping[str, Array], train: bool = True) -> Params:
        """The dense weights and these keys' rows. Unless `train`, a missing row reads as zeros."""
        self.workers.waiter.roll_call.answer()
        params = self.fetch(keys, train)
        self._pulled.update(params.keys)
        return params._replace(more=self._pull_more)

    def _pull_more(self, keys: Mapping[str, Array], train: bool) -> Params:
        self.meter.switch("pull")
        params = self.pull(keys, train)
        self.meter.switch("compute")
        return params

    @abstractmethod
    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        """Carry out a pull."""

    def push(self, grads: Mapping[str, Array], samples: int) -> None:
        """Hand over mean gradients, each table at most once a step.

        A sparse gradient has a row for each of the `values` of that table's last pull. The
        arrays are the strategy's until the next step's first pull, or a flush, has returned.
        """
        if repeated := self._grads.keys() & grads.keys():
            raise ValueError(f"pushed twice in one step: {', '.join(sorted(repeated))}")
        self._grads.update(grads)
        self._samples = samples

    def send_ahead(self, name: str, grads: Array, samples: int) -> None:  # noqa: B027 (optional)
        """A dense gradient that this step will push is ready, and may start to travel.

        Tables come in the job's order, and only if the job has `overlap`.
        """

    def end_step(self) -> None:
        grads = self._grads if self._samples else {}
        push = Push(grads, self._samples, self.lr_scale, terms=self.terms)
        self._grads, self._samples = {}, 0
        self.meter.tally.pushes_sent += 1
        self.meter.tally.samples += push.samples
        if self._own_clip_norm:
            parts = [grad[self._marks[name] :] for name, grad in grads.items()]
            factor = clip_factor(sum(map(squares, parts)), self._own_clip_norm)
            for part in parts if factor < 1 else ():
                part *= factor
        if self._top_k:
            self._top_k.thin(push.grads, self._pulled)
        self.commit(push)

    @abstractmethod
    def commit(self, push: Push) -> None:
        """Apply a step's gradients, or send them on their way."""

    def flush(self) -> None:
        """Collective. Returns once every push is applied; workers may have made unequally many."""
        self._turns = 0

    def pause(self) -> None:
        """Collective. Flushes, and lets the servers' `serve` return. A later pull resumes."""
        self.flush()

    def withheld(self) -> dict[str, Contents]:
        """Changes to the weights that this worker has made and, even after a flush, not shared."""
        return {}

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """Collective. Releases any shared memory."""
