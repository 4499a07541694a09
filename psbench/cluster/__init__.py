"""Ranks, nodes and roles; moving bytes; waiting; failing. Only this package uses MPI."""
