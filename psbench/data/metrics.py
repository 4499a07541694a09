"""How well logits predict labels."""

import numpy as np

from psbench_kernels import Array


def auc(labels: Array, logits: Array) -> float | None:
    """The chance that a positive outranks a negative, ties counting half. It needs both."""
    positives, negatives = np.sort(logits[labels > 0]), np.sort(logits[labels == 0])
    if not (len(positives) and len(negatives) and np.isfinite(logits).all()):
        return None
    below = np.searchsorted(negatives, positives, "left").sum()
    not_above = np.searchsorted(negatives, positives, "right").sum()
    return float((below + not_above) / (2 * len(positives) * len(negatives)))


def log_loss(labels: Array, logits: Array) -> float | None:
    if not (len(logits) and np.isfinite(logits).all()):
        return None
    precise = logits.astype(np.float64)
    return float(np.mean(np.logaddexp(0, precise) - labels * precise))
