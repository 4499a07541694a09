"""Readers and generators that produce batches."""
