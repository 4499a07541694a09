"""How well logits predict labels. A row with a weight of 4 counts as four rows."""

import numpy as np

from psbench_kernels import Array


def auc(labels: Array, logits: Array, weights: Array | None = None) -> float | None:
    """The chance that a positive outranks a negative, ties counting half. It needs both."""
    if weights is not None:
        return group_auc(labels, logits, np.zeros(len(labels), bool), weights)
    positives, negatives = np.sort(logits[labels > 0]), np.sort(logits[labels == 0])
    if not (len(positives) and len(negatives) and np.isfinite(logits).all()):
        return None
    below = np.searchsorted(negatives, positives, "left").sum()
    not_above = np.searchsorted(negatives, positives, "right").sum()
    return float((below + not_above) / (2 * len(positives) * len(negatives)))


def group_auc(
    labels: Array, logits: Array, groups: Array, weights: Array | None = None
) -> float | None:
    """The mean AUC of the groups that have both labels, each counting by its rows."""
    if not (len(logits) and np.isfinite(logits).all()):
        return None
    order = np.lexsort((logits, groups))
    labels, logits, groups = labels[order], logits[order], groups[order]
    weights = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
    opens = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(opens | np.append(True, logits[1:] != logits[:-1]))
    yes, no = (np.add.reduceat(weights * own, ties) for own in (labels > 0, labels == 0))
    group, before = np.cumsum(opens[ties]) - 1, np.cumsum(no) - no
    outranked = before - before[opens[ties]][group] + no / 2
    wins, yes, no = (np.bincount(group, own) for own in (yes * outranked, yes, no))
    if not (both := yes * no > 0).any():
        return None
    return float(np.average(wins[both] / (yes * no)[both], weights=(yes + no)[both]))


def log_loss(labels: Array, logits: Array, weights: Array | None = None) -> float | None:
    if not (len(logits) and np.isfinite(logits).all()):
        return None
    precise = logits.astype(np.float64)
    return mean(np.logaddexp(0, precise) - labels * precise, weights)


def mean(values: Array, weights: Array | None) -> float:
    """It is 0 if all weights are."""
    if weights is None:
        return float(values.mean(dtype=np.float64))
    return float(values.astype(np.float64) @ weights / (weights.sum(dtype=np.float64) or 1))
