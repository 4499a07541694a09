"""What a strategy offers the training loop, and what it writes in order to offer that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from psbench.cluster.codecs import CODECS, Codecs, compression, rounds_rows
from psbench.cluster.devices import Devices
from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.cluster.topology import Cluster, RoleOptions, Roles, Team, all_workers, with_servers
from psbench.cluster.transport import Transport
from psbench.config import Option
from psbench.ps.server import Server
from psbench.tables.backend import Backend
from psbench.tables.bounds import Bounds
from psbench.tables.spec import Contents, Params, Push, TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Job:
    """One training, as one rank sees it."""

    team: Team
    tables: Sequence[TableSpec]
    initial: Mapping[str, Array]  # dense weights on the host; only the first worker's are used
    backend: Backend
    options: Mapping[str, Any]  # the strategy's own
    devices: Devices = field(default_factory=Devices)
    meter: Meter = field(default_factory=Meter)
    compress: str | None = None
    hyperparameters: int = 0  # how many of a framework's travel with each push
    overlap: bool = False  # whether dense gradients may leave before their step has ended
    partial_steps: bool = False  # whether a step needs afresh only the dense tables that it pushed
    uses_blas_threads: bool = True  # a built-in model's products run on the kernels' threads
    # Every rank's copy of some rows to start from: for each chunk, a name, ids and their weights.
    initial_rows: Callable[[], Iterable[tuple[str, Array, Array]]] | None = None

    def transport(self, group: Group | None, collective: bool = False) -> Transport:
        assert group is not None
        transport = self.devices.transport(group, self.meter, self.backend, collective)
        transport.one_rank_a_node = all(len(node) == 1 for node in self.team.worker_nodes)
        return transport

    def codecs(self) -> Codecs:
        method, _ = compression(self.compress)
        grads = (
            {table.name: CODECS[method](table.counts) for table in self.tables} if method else {}
        )
        rows = [table.name for table in self.tables if table.sparse and rounds_rows(self.compress)]
        return Codecs(grads, {name: grads[name] for name in rows})


class Turn(NamedTuple):
    """A worker's next batch is this part of this update's samples, counted since the last flush."""

    update: int
    part: int = 0
    parts: int = 1


@dataclass(frozen=True, kw_only=True)
class Steps(Option):
    """A number of steps that trades accuracy for speed, and that tuning therefore searches."""


@dataclass(frozen=True, kw_only=True)
class Interval(Steps):
    """Unless it is given, it is `usual`, or fewer in a short run."""

    default: None = None
    type: Any = int | None
    least: float | None = 1
    usual: int


@dataclass(frozen=True, kw_only=True)
class TableNames(Option):
    """Some of the model's tables, with commas between. Unless it is given, all."""

    default: None = None
    type: Any = str | None


class Stage(IntEnum):
    """How far a pull has come. A strategy's `route`, `find` and `read` start these stages."""

    OPENED = 0
    ROUTED = 1  # its keys are distinct, and dealt to their owners
    FOUND = 2  # the owners find or make its rows. No step can outdate that.
    READ = 3  # the owners read the weights, and send them
    ARRIVED = 4


class Pull:
    """A request for the dense weights and some keys' rows.

    It is open until the end of the step that pushes its gradient, or until `close`. Until then its
    keys must not change.
    """

    def __init__(self, strategy: "Strategy", keys: Mapping[str, Array], train: bool) -> None:
        self.keys, self.train, self.open, self.stage = keys, train, True, Stage.OPENED
        self.joins = False  # whether it may take the dense weights of a pull that is being read
        self.state: Any = None  # what the strategy keeps from one stage to the next
        self._strategy = strategy
        self._id: int | None = None
        self._params: Params | None = None
        strategy.open_pulls.append(self)

    @property
    def id(self) -> int:
        """The name of its buffers, on workers and servers, which it holds from the first use.

        It is the lowest that no other pull of its tables holds, so that buffers are reused.
        """
        if self._id is None:
            tables = self.keys.keys() or {""}
            taken = [other._id for other in self.others() if tables & (other.keys.keys() or {""})]
            self._id = min(set(range(len(taken) + 1)) - set(taken)) if taken else 0
        return self._id

    def advance(self, stage: Stage) -> "Pull":
        """Start the stages up to this one. Reading finds the rows too, if that is still to do."""
        if self.stage < stage:
            if self.stage is Stage.OPENED:
                self._strategy.route(self)
            if stage is Stage.FOUND:
                self._strategy.find(self)
            elif stage is Stage.READ:
                self._strategy.read(self)
            self.stage = stage
        return self

    def wait(self) -> Params:
        """The rows last while the pull is open, and the dense weights until the next wait or step.

        Under a synchronous strategy they include every step that ended before this call. Under
        others they may be as old as the pull.
        """
        if self._params is None:
            if not self.open:
                raise ValueError("this pull is closed")
            self._id, strategy = self.id, self._strategy
            strategy.workers.waiter.roll_call.answer()
            self._params = strategy.finish_pull(self.advance(Stage.READ))
            self.stage = Stage.ARRIVED
            if self.keys and strategy.ahead:  # the next step's pull works while this one computes
                for pull in strategy.open_pulls:
                    if pull.train and pull.keys and pull.stage < Stage.READ:
                        pull.advance(strategy.ahead)
                        break
        return self._params

    def close(self) -> None:
        if self.open:
            if self._id is not None and Stage.ROUTED < self.stage < Stage.ARRIVED:
                self.wait()  # its buffers must not be reused while they are being filled
            self.open, self._params, self.state = False, None, None
            self._strategy.open_pulls.remove(self)

    def restart(self) -> None:
        """Its rows are about to be renumbered. It asks again, unless they have been handed out."""
        if self.keys and self.stage is Stage.ARRIVED:
            self.close()
        elif self.keys and self.stage is Stage.READ:
            self.wait()
            self.stage, self.state, self._params = Stage.OPENED, None, None

    def others(self) -> list["Pull"]:
        """Those that hold buffers."""
        return [p for p in self._strategy.open_pulls if p._id is not None and p is not self]


class Strategy(ABC):
    """Decides where parameters live, what travels, and who waits for whom.

    An instance lives on each worker. It sees named tables and keys, never a batch or a model.
    The loop calls `pull`, `push`, `end_step` and `flush`. A subclass writes `commit`, and either a
    blocking `fetch` or, to keep each pull's rows apart itself, `finish_pull`.
    """

    # Whether all workers' steps make one update. If so, it must equal serial training.
    synchronous: ClassVar[bool]
    racy: ClassVar[bool] = False  # whether updates of one weight may overwrite each other
    delays_dense: ClassVar[bool] = False  # whether dense weights travel only now and then
    turns_rise: ClassVar[bool] = True  # whether a worker's next turn is always later than its last
    crosses_nodes: ClassVar[bool] = True
    sends_gradients: ClassVar[bool] = True
    runs_on_gpus: ClassVar[bool] = True
    # Whether its step sends no message, and gives a GPU nothing but the tables' kernels.
    only_launches: ClassVar[bool] = False
    uses_collectives: ClassVar[bool] = False
    uses_servers: ClassVar[bool] = False
    # Its options, beside those that it inherits: each a default, or an `Option`. An `Option` of a
    # built-in strategy is a flag too. An instance finds the user's values in `options`.
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def roles(cls, cluster: Cluster, settings: RoleOptions) -> Roles:
        """Raises CannotRunError, with the reason, on a cluster where it cannot run."""
        if cls.uses_servers:
            server_nodes = settings.server_nodes or len(cluster.spare_nodes)
            return with_servers(cluster.nodes + cluster.spare_nodes, settings.servers, server_nodes)
        return all_workers(cluster.nodes)

    @classmethod
    def server(cls, job: Job) -> Server:
        """What the server ranks run, if it uses servers."""
        raise NotImplementedError

    @classmethod
    def options_for(cls, options: Mapping[str, Any], workers: int) -> Mapping[str, Any]:
        """With values for those that the user left open, and that depend on the cluster."""
        return options

    @classmethod
    def obstacle_to(cls, bounds: Bounds) -> str | None:
        """Why its tables cannot keep to these bounds, if they cannot."""
        return None

    @classmethod
    def pushes_per_update(cls, options: Mapping[str, Any]) -> int:
        """Of an asynchronous strategy: an update is the mean of so many pushes."""
        return 1

    @classmethod
    def lead_bound(cls, options: Mapping[str, Any]) -> int | None:
        """By how many steps a worker may lead the slowest, if that is limited."""
        return 0 if cls.synchronous else None

    @classmethod
    def row_bound(cls, options: Mapping[str, Any]) -> int | None:
        """Within how many steps a worker exchanges a row with the servers, if it keeps any."""
        return None

    def __init__(self, job: Job) -> None:
        assert job.team.workers is not None
        self.workers: Group = job.team.workers
        self.backend, self.meter, self.options = job.backend, job.meter, dict(job.options)
        self.holding: Holding | None = None  # the tables or shards that this worker holds
        self.copies: list[Store] = []  # whole tables that it keeps besides
        self.lookahead = 1  # how many steps' pulls it wants open at a time
        self.ahead = Stage.OPENED  # how far a pull goes before anyone waits for it
        self.open_pulls: list[Pull] = []
        self.overlap = job.overlap
        self._sparse_tables = {table.name for table in job.tables if table.sparse}
        self._step_grads: dict[str, Array] = {}
        self._step_pulls: dict[str, Pull] = {}
        self._samples = self._turns = 0

    def pull(self, keys: Mapping[str, Array], train: bool = True) -> Pull:
        """Ask for the dense weights and these rows. Unless `train`, a missing row reads as 0."""
        return self._started(Pull(self, keys, train))

    def pull_dense(self, train: bool = True) -> Pull:
        """The dense weights for the next step, whose rows may have been asked for already."""
        pull = Pull(self, {}, train)
        pull.joins = train
        return self._started(pull)

    def _started(self, pull: Pull) -> Pull:
        # A strategy that stops short of reading would only delay the pull that is due first.
        return pull.advance(Stage.READ) if self.ahead is Stage.READ else pull

    def push(self, grads: Mapping[str, Array], pull: Pull | None, samples: int) -> None:
        """Hand over mean gradients, each table at most once a step. Dense ones need no pull.

        A sparse gradient has a row for each of the pull's `values`. The arrays are the strategy's
        until the next step's first wait, or a flush, has returned. If the job has `overlap`, dense
        ones start to travel at once.
        """
        for name, grad in grads.items():
            if name in self._step_grads:
                raise ValueError(f"{name} was pushed twice in one step")
            if name in self._sparse_tables:
                if not (pull and pull.train and name in pull.wait().rows):
                    raise ValueError(f"the gradient of {name} needs a training pull of its rows")
            elif self.overlap and samples:
                self.start_push(name, grad, samples)
            self._step_grads[name] = grad
            if pull:
                self._step_pulls[name] = pull
        self._samples = samples

    def end_step(self, lr_scale: float = 1.0, hyperparameters: tuple[float, ...] = ()) -> None:
        grads, pulls, samples = self._step_grads, self._step_pulls, self._samples
        self._step_grads, self._step_pulls, self._samples = {}, {}, 0
        self.meter.tally.pushes_sent += 1
        self.meter.tally.samples += samples
        ids = {name: pull.id for name, pull in pulls.items()}
        self.commit(Push(grads if samples else {}, samples, lr_scale, 1, hyperparameters, ids))
        for pull in pulls.values():
            pull.close()

    def next_turn(self) -> Turn:
        self._turns += 1
        return Turn(self._turns - 1, self.workers.rank, self.workers.size)

    def route(self, pull: Pull) -> None:  # noqa: B027 (optional)
        """Make its keys distinct, and deal them to their owners."""

    def find(self, pull: Pull) -> None:  # noqa: B027 (optional)
        """Have its rows found or made, without waiting for that."""

    def read(self, pull: Pull) -> None:  # noqa: B027 (optional)
        """Ask for its weights, without waiting for them."""

    def finish_pull(self, pull: Pull) -> Params:
        """The weights, with the rows in buffers that belong to the pull's id."""
        raise NotImplementedError

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        """Carry out a pull at once. It takes the place of earlier ones of its tables."""
        for earlier in list(self.open_pulls):
            if not earlier.keys or earlier.keys.keys() & keys.keys():
                earlier.close()
        return self.pull(keys, train).wait()

    def start_push(self, name: str, grads: Array, samples: int) -> None:  # noqa: B027 (optional)
        """A dense gradient of the next commit is ready, and may start to travel."""

    def stand_by(self) -> None:  # noqa: B027 (optional)
        """Collective. Do what the other workers need of this one, before it awaits them."""

    @abstractmethod
    def commit(self, push: Push) -> None:
        """Apply a step's gradients, or send them on their way."""

    def flush(self) -> None:
        """Collective. Returns once every push is applied; workers may have made unequally many."""
        self._turns = 0
        for pull in self.open_pulls:
            if pull.stage is Stage.FOUND:  # rows may be renumbered now
                pull.stage, pull.state = Stage.OPENED, None

    def pause(self) -> None:
        """Collective. Flushes, and lets the servers' `serve` return. A later pull resumes."""
        self.flush()

    def withheld(self) -> dict[str, Contents]:
        """Changes to the weights that this worker has not shared, even after a flush."""
        return {}

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """Collective. Releases any shared memory."""
