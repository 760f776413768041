"""Retrieval-sparse attention: its settings, the choice of keys, and what a sequence remembers of it."""
