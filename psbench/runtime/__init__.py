"""The one way to start a job, on which the benchmark, `train` and the library all stand.

`place` gives the ranks their roles and devices under a strategy, `Placement.job` adds the tables,
and a `Session` runs the job. A `Plan` holds the data and the model, for those who have them.
"""
