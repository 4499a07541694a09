"""The vocabulary that is stored with a user's model, and tables that grow with it."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from psbench.checkpoint.folder import Training
from psbench.data.vocabulary import Vocabulary
from psbench.runtime.bundles import Bundle
from psbench.runtime.state import State

VOCABULARY = "psbench.vocabulary"  # its name among what is registered, and in an export


def vocabulary_in(state: State, training: Training | None = None) -> Vocabulary | None:
    registered = state.get("registered", {})
    if VOCABULARY in registered:
        return Vocabulary.stored(registered[VOCABULARY])
    if training and training.encoding:  # a built-in model, or version 2 of checkpoints
        ids = registered.get("vocabulary", {})
        return Vocabulary.stored({"encoding": asdict(training.encoding), "ids": ids})
    return None


def grown(
    state: State, bundles: Sequence[Bundle], saved: Vocabulary | None, ours: Vocabulary | None
) -> State:
    """With a row of zeros for each new id, in every tensor that has one row for each id.

    Other tensors keep their shape, and so are refused: in a table that holds slot after slot,
    the rows would have moved.
    """
    if not (saved and ours and saved.in_use and ours.in_use and saved.sizes):
        return state
    growths = {*zip(saved.sizes, ours.sizes, strict=True), (max(saved.sizes), max(ours.sizes))}
    weights, optimizer = dict(state["weights"]), dict(state["optimizer"])
    for tensor in (tensor for bundle in bundles for tensor in bundle.tensors):
        before = np.shape(weights.get(tensor.name, 0))
        if before[:1] + tensor.shape[:1] in growths and before[0] < tensor.shape[0]:
            more = [(0, tensor.shape[0] - before[0])] + [(0, 0)] * (len(before) - 1)
            weights[tensor.name] = np.pad(weights[tensor.name], more)
            for name, part in optimizer.items():
                if name.rpartition("/")[0] == tensor.name and part.shape == before:
                    optimizer[name] = np.pad(part, more)
    return state | {"weights": weights, "optimizer": optimizer}
