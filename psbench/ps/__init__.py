"""The parameter server: its loop, its client, and what travels between them."""
