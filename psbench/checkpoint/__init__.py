"""The checkpoint format: a manifest, and tables in pieces. It knows nothing of ranks."""
