"""Saved caches. docs/file-format.md describes them."""
