"""Training a user's own model under a strategy: what the adapters of all frameworks share."""

from psbench.cluster import joining

__all__ = ["joining"]  # first, since it starts MPI
