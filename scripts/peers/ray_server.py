"""A synchronous parameter server of Ray actors. Only a batch's distinct rows travel.

The driver passes references, so arrays go from actor to actor through the object store. One call
to the server applies a step's gradients and reads the next step's rows.
"""

import os
import time

import numpy as np
import ray
import torch
from job import BATCH, WARM_UP_STEPS, Job, serve
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch_model import DeepFm, Head, log_loss, optimizers_for, tensors

Message = dict[str, np.ndarray]


def view(array: np.ndarray) -> Tensor:
    """Without a copy. The object store's arrays are read-only, and nothing here writes to them."""
    return torch.from_numpy(array)


@ray.remote
class Server:
    def reset(self, job: Job) -> None:
        self._job, self._model = job, DeepFm(job)
        self._sparse, self._dense = optimizers_for(self._model)

    @torch.no_grad()
    def step(self, *pushes: Message) -> list[Message]:
        """Each worker's reply. The first pushes hold no gradients, only the ids that they want."""
        parameters = list(self._model.head.parameters())
        if "rows" in pushes[0]:
            ids = torch.cat([view(push["ids"]) for push in pushes])
            distinct, inverse = ids.unique(return_inverse=True)
            grads = torch.cat([view(push["rows"]) for push in pushes])
            sums = torch.zeros(len(distinct), grads.shape[1]).index_add_(0, inverse, grads)
            self._sparse.update(distinct, sums)
            dense = sum(view(push["dense"]) for push in pushes)
            for parameter, grad in zip(
                parameters, dense.split([p.numel() for p in parameters]), strict=True
            ):
                parameter.grad = grad.view_as(parameter)
            self._dense.step()
        table, weights = self._model.table.weight, parameters_to_vector(parameters).numpy()
        return [
            {"dense": weights, "rows": table.index_select(0, view(push["wanted"])).numpy()}
            for push in pushes
        ]

    def test_logits(self) -> np.ndarray:
        return self._model.test_logits(self._job)


@ray.remote
class Worker:
    def reset(self, job: Job, worker: int, workers: int) -> None:
        self._head, self._workers = Head(), workers
        self._ids, self._dense, self._labels = tensors(job, "train")
        self._turns = iter(job.turns(worker, workers))

    def look_ahead(self) -> Message:
        self._turn = next(self._turns, slice(0, 0))
        self._distinct, self._inverse = self._ids[self._turn].flatten().unique(return_inverse=True)
        return {"wanted": self._distinct.numpy()}

    def gradients(self, reply: Message) -> Message:
        parameters = list(self._head.parameters())
        vector_to_parameters(view(reply["dense"]), parameters)
        rows = view(reply["rows"]).requires_grad_()
        logits = self._head(rows.index_select(0, self._inverse), self._dense[self._turn])
        loss = log_loss(logits, self._labels[self._turn]) / self._workers
        row_grads, *dense_grads = torch.autograd.grad(loss, [rows, *parameters])
        push = {
            "ids": self._distinct.numpy(),
            "rows": row_grads.numpy(),
            "dense": parameters_to_vector(dense_grads).numpy(),
        }
        return push | self.look_ahead()


def timed_steps(job: Job, team: list[ray.actor.ActorHandle], steps: int) -> float:
    """From fresh weights."""
    resets = [worker.reset.remote(job, place, len(team)) for place, worker in enumerate(team)]
    ray.get([server.reset.remote(job), *resets])
    step = server.step.options(num_returns=len(team))
    started = time.perf_counter()
    replies = step.remote(*(worker.look_ahead.remote() for worker in team))
    for _ in range(steps):  # submitted ahead, so that no step waits for the driver
        replies = step.remote(*(w.gradients.remote(r) for w, r in zip(team, replies, strict=True)))
    ray.get(replies)
    return time.perf_counter() - started


def train(job: Job, workers: int) -> None:
    team.extend(Worker.remote() for _ in range(workers - len(team)))
    timed_steps(job, team[:workers], WARM_UP_STEPS)
    seconds = timed_steps(job, team[:workers], job.samples // (workers * BATCH))
    job.finish(seconds, ray.get(server.test_logits.remote()))


ray.init(
    address="local",
    num_cpus=len(os.sched_getaffinity(0)),
    include_dashboard=False,
    object_store_memory=512 * 2**20,
    _node_ip_address="127.0.0.1",
)
server, team = Server.remote(), []
serve(train)
