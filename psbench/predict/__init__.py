"""From records to clusters that the user does not have. It needs no MPI.

`calibration` reads the records, `rehearsal` simulates a few steps, and `speed` fits between those.
`learning` says how many samples a job will need, and `buying` what it costs on some `machines`.
"""
