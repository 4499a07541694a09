"""Several synchronous workers of a user's loop: after `backward()`, `.grad` is their mean.

Each then makes the same step with the user's own optimizer. A worker that misses any of the user's
code in between is behind, and afterwards gets a copy of what another has.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np
import torch

from psbench.errors import InputError
from psbench.runtime.trees import tree_of
from psbench.torch.link import Link, Listener
from psbench.torch.meetings import Meeting, Meetings, Want
from psbench.torch.row_gradients import RowGradient, gather
from psbench.torch.states import Replica
from psbench.torch.watching import GRAD, Watched

# Where a worker asks for the mean. The later, the more of the user's code it has passed.
_IN_BACKWARD, _IN_STEP, _STOPPING, _NOT_AT_ALL = range(4)
_owners: dict[int, "InStep"] = {}  # by the id of a parameter whose mean is put off


class _PutOff(torch.nn.Parameter):
    """The class of a parameter between the passes of one step. A reader still gets the mean."""

    @property
    def grad(self) -> torch.Tensor | None:
        if owner := _owners.get(id(self)):
            owner.before_reading()
        return GRAD.__get__(self)

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        GRAD.__set__(self, grad)


class InStep(Listener):
    def __init__(self, link: Link, meetings: Meetings, replica: Replica, passes: int) -> None:
        """The mean is put off until so many backward `passes` have been made."""
        self._link, self._meetings, self._replica, self._each = link, meetings, replica, passes
        self._strategy, self._rank = link.lookups.strategy, meetings.rank
        meetings.actions = {
            Want.STOP: self._catch_up,
            Want.CATCH_UP: self._catch_up,
            Want.STEP: self._step,
            Want.MEAN: self._mean,
            Want.ROWS: self._gather,
        }
        self._dense = [own for bound in link.bounds for own in bound.parameters]
        self._others = [  # they may be thawed, or count in a norm
            own
            for name, own in link.model.named_parameters()
            if name not in link.trained and own.is_floating_point() and type(own) is not Watched
        ]
        for parameter in self._others:
            link.listen_to(parameter)
        self._put_off: list[torch.nn.Parameter] = []
        self._behind: dict[int, Want] = {}  # by worker, what it wanted when it last fell behind
        self.waiting = 0  # passes that are in no mean yet
        self._in_pass = self._has_mean = self._reweighed = False
        self._rows_are_apart = self._rows_are_spent = False

    @property
    def may_send(self) -> bool:  # type: ignore[override]
        return self.waiting + 1 >= self._each

    def in_backward(self) -> None:
        if not self._in_pass:
            self._in_pass = True
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def before_reading(self) -> None:
        if self.waiting and torch._C._current_graph_task_id() < 0:
            self._ask_for_mean(_IN_BACKWARD)

    def gather(self, gradients: Sequence[RowGradient]) -> None:
        if self._rows_are_apart or self._in_pass:
            self._meetings.hold(Want.ROWS, self._link.samples)

    def reweigh(self) -> None:
        self._reweighed = self._has_mean and not self.waiting

    def forget(self) -> None:
        """The gradients are gone, or have made a step."""
        self._end_waiting()
        self._in_pass = self._has_mean = self._reweighed = False

    def require_mean(self) -> None:
        """In a step. A gradient that was assigned by hand has seen no backward pass."""
        if self._reweighed:
            raise InputError("samples was changed after backward(), too late. Set it before.")
        if self.waiting or not (self._has_mean or all(p.grad is None for p in self._dense)):
            self._ask_for_mean(_IN_STEP)

    def mean_loss(self, loss: torch.Tensor) -> torch.Tensor:
        mean = np.array([float(loss.detach())])
        self._meetings.sum(Want.LOSS, 0, self._link.samples, mean, mean=True)
        return loss + (loss.new_tensor(mean[0]) - loss.detach())

    def step(self, update: Callable[[], Any]) -> Any:
        """Update the rows, and all else with `update`."""
        groups = self._replica.groups.groups()
        settings = (
            value for group in groups for value in (float(group.get("lr") or 0), *group.values())
        )
        numbers = hash(tuple(own for own in settings if isinstance(own, Real) and own == own))
        self._meetings.hold(Want.STEP, facts=[numbers % 2**52])
        outcome = None if self._rank in self._behind else update()
        if any(want != Want.STOP for want in self._behind.values()):
            self._meetings.hold(Want.CATCH_UP)
        self.forget()
        return outcome

    def stop(self) -> None:
        """Returns once all workers are here, and alike."""
        if self.waiting:
            self._ask_for_mean(_STOPPING)
        self._meetings.hold(Want.STOP)

    def _after_backward(self) -> None:
        self._in_pass = self._reweighed = self._rows_are_spent = False
        self.passes, self.waiting = self.passes + 1, self.waiting + 1
        if self.waiting >= self._each:
            self._ask_for_mean(_IN_BACKWARD)
        elif not self._put_off:
            self._put_off = [p for p in self._dense + self._others if type(p) is torch.nn.Parameter]
            for parameter in self._put_off:
                _owners[id(parameter)], parameter.__class__ = self, _PutOff

    def _end_waiting(self) -> None:
        for parameter in self._put_off:
            parameter.__class__ = torch.nn.Parameter
            del _owners[id(parameter)]
        self._put_off, self.waiting = [], 0

    def _ask_for_mean(self, where: int) -> None:
        self._end_waiting()
        link, self._has_mean = self._link, True
        others = any(self._has_grad(own) for own in self._others)
        rows = (bool(own.embedding.pending) for own in link.rows)
        self._meetings.hold(Want.MEAN, link.samples, [where, others, *rows])

    def _mean(self, meeting: Meeting) -> None:
        link, weights, asked = self._link, meeting.weights, meeting.askers[self._rank]
        where = np.where(meeting.askers, meeting.facts[:, 0], _NOT_AT_ALL)
        for worker in np.flatnonzero(where > where.min()).tolist():
            self._behind[worker] = Want(meeting.wants[worker])
        self._weigh_rows(weights[self._rank])
        others, *rows = meeting.facts[weights > 0, 1:].sum(axis=0).astype(bool).tolist()
        for own, exists in zip(link.rows, rows, strict=False):
            own.exists |= exists and asked
        self._rows_are_apart |= any(rows)
        if link.bounds and weights.any():
            link.push_dense(link.samples if asked else 0)
            dense = self._end_round()
            if asked:
                link.take_mean(dense, bool(weights[self._rank]))
        elif not weights.any():
            for parameter in self._dense:
                parameter.grad = None
        if others:
            self._mean_of_others(weights[self._rank])

    def _mean_of_others(self, weight: float) -> None:
        counts = np.array([self._has_grad(own) * weight for own in self._others], float)
        for own, is_used in zip(self._others, self._meetings.summed(counts), strict=True):
            if is_used:
                counted = weight and own.grad is not None
                grad = own.grad.detach().to_dense() if counted else torch.zeros_like(own)  # type: ignore[union-attr]
                mean = (grad.to("cpu", torch.float64) * weight).contiguous()
                self._meetings.summed(mean.numpy().reshape(-1))
                own.grad = mean.to(own)

    def _weigh_rows(self, weight: float) -> None:
        for pending in (own.embedding.pending for own in self._link.rows):
            pending[:] = [
                part._replace(weight=part.weight or weight)
                for part in pending
                if part.weight or weight
            ]

    def _gather(self, meeting: Meeting) -> None:
        self._drop_spent_rows(meeting)
        self._weigh_rows(meeting.weights[self._rank])
        gather(self._link.rows, self._meetings.gathered)
        self._rows_are_apart = False

    def _step(self, meeting: Meeting) -> None:
        link, askers, groups = self._link, meeting.askers, self._replica.groups
        stepping = [own for own in np.flatnonzero(askers).tolist() if own not in self._behind]
        if not stepping:
            return
        self._behind |= dict.fromkeys(np.flatnonzero(~askers).tolist(), Want.STOP)
        # A schedule may have missed steps, or heed this worker's loss.
        if np.ptp(meeting.facts[:, 0] if link.rows else meeting.facts[askers, 0]):
            groups.load_state_dict(tree_of(self._strategy.workers, stepping[0], groups.state_dict))
        if link.rows:
            self._drop_spent_rows(meeting)
            share = slice(0)
            if self._rank in stepping:
                share = slice(stepping.index(self._rank), None, len(stepping))
            link.push_rows(1, len(askers), share)  # they have their weights already
            self._end_round()
            link.outdate()
            self._rows_are_spent = True

    def _drop_spent_rows(self, meeting: Meeting) -> None:
        """A worker that has stopped may not have come to its `zero_grad`."""
        if self._rows_are_spent and meeting.wants[self._rank] == Want.STOP:
            for own in self._link.rows:
                own.clear()

    def _catch_up(self, meeting: Meeting) -> None:
        if not self._behind:
            return
        link, replica = self._link, self._replica
        source = min(set(range(len(meeting.wants))) - self._behind.keys())
        state, grads, rows = tree_of(
            self._strategy.workers,
            source,
            lambda: (
                replica.snapshot(),
                [own.grad for own in self._dense],
                [own.exists for own in link.rows],
            ),
        )
        for own, exists in zip(link.rows, rows, strict=True):
            if self._rank == source:
                own.own_it()
            own.shared, own.exists = None, exists
            if not exists:
                own.clear()
        self._rows_are_apart = any(rows)
        if self._rank in self._behind:
            replica.restore(state)
            for parameter, grad in zip(self._dense, grads, strict=True):
                parameter.grad = None if grad is None else grad.to(parameter.device)
        self._behind.clear()

    def _end_round(self) -> Any:
        self._strategy.end_step(1.0, self._link.hyperparameters())
        with closing(self._strategy.pull_dense()) as pull:
            return pull.wait().dense

    @staticmethod
    def _has_grad(parameter: torch.Tensor) -> bool:
        return type(parameter) is not Watched and parameter.grad is not None
