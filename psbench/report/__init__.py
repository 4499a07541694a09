"""A record, or a file summary, as text for people. Nothing here needs MPI."""
