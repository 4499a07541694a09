"""The vocabulary that is stored with a user's model, and tables that grow with it."""

from dataclasses import asdict

import numpy as np

from psbench.checkpoint.folder import Training
from psbench.data.vocabulary import Vocabulary
from psbench.runtime.state import ModelState, State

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
    state: State, model: ModelState, saved: Vocabulary | None, ours: Vocabulary | None
) -> State:
    """With a row of zeros for each new id, in every tensor that has one row for each id.

    Other tensors keep their shape, and so are refused: in a table that holds slot after slot,
    the rows would have moved.
    """
    if not (saved and ours and saved.in_use and ours.in_use and saved.sizes):
        return state
    growths = {*zip(saved.sizes, ours.sizes, strict=True), (max(saved.sizes), max(ours.sizes))}
    weights, optimizer = dict(state["weights"]), dict(state["optimizer"])
    for name, shape in model.shapes.items():
        before = np.shape(weights.get(name, 0))
        if before[:1] + shape[:1] in growths and before[0] < shape[0]:
            more = [(0, shape[0] - before[0])] + [(0, 0)] * (len(before) - 1)
            weights[name] = np.pad(weights[name], more)
            for key, part in optimizer.items():
                if key.rpartition("/")[0] == name and np.shape(part) == before:
                    optimizer[key] = np.pad(part, more)
    sizes = {
        name: model.sizes[name] if (rows, model.sizes.get(name)) in growths else rows
        for name, rows in state.get("sizes", {}).items()
    }
    return state | {"weights": weights, "optimizer": optimizer, "sizes": sizes, "sums": ()}
