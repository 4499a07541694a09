"""Training a user's own model under a strategy: what the adapters of all frameworks share."""
