"""From a record to a cluster that the user does not have. It needs no MPI."""
