"""Parameter server, allreduce or Hogwild: measured side by side, and checked."""
