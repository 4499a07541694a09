"""From rows to samples, and gradients back again.

A batch has `[samples, slots]` bags. Bag `b` holds occurrences `offsets[b] - offsets[0]` up to
`offsets[b + 1] - offsets[0]`; with `offsets=None` all bags are equally large. Occurrence `i`
refers to row `inverse[i]` and counts `values[i]` (float32) times, or once with `values=None`.
Float arrays of two or more axes may be views, as long as the last axis is contiguous.
"""

import numpy as np

from psbench_kernels import Array


def pool(
    rows: Array, inverse: Array, offsets: Array | None, values: Array | None, out: Array
) -> None:
    """Write each bag's weighted sum of rows to `out[sample, slot]`."""
    out[:] = 0
    weights = 1 if values is None else values[:, None]
    np.add.at(out, _bags(out, inverse, offsets), rows[inverse] * weights)


def merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    scale: float,
    out: Array,
) -> None:
    """Add `scale * grads[sample, slot]` to the row of `out` of each occurrence in that bag."""
    weights = scale if values is None else scale * values[:, None].astype(out.dtype)
    np.add.at(out, inverse, grads[_bags(grads, inverse, offsets)] * weights)


def interact(pooled: Array, sums: Array, logits: Array) -> None:
    """Add the dot products of all pairs of a sample's slots to its logit.

    `sums[sample]` receives the sum over slots, which the backward pass needs.
    """
    sums[:] = pooled.sum(axis=1)
    logits += ((sums**2).sum(axis=1) - (pooled**2).sum(axis=(1, 2))) / 2


def interact_backward(pooled: Array, sums: Array, logit_grads: Array, out: Array) -> None:
    """Add the gradient of `interact` with respect to `pooled` to `out`."""
    out += logit_grads[:, None, None] * (sums[:, None] - pooled)


def _bags(bagged: Array, inverse: Array, offsets: Array | None) -> tuple[Array, Array]:
    """Each occurrence's sample and slot."""
    samples, slots, _ = bagged.shape
    bags = samples * slots
    sizes = len(inverse) // max(bags, 1) if offsets is None else np.diff(offsets)
    return np.divmod(np.repeat(np.arange(bags), sizes), max(slots, 1))
