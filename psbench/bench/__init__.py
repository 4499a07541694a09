"""The runner: it owns the clock, repeats and checks, and writes the record."""
