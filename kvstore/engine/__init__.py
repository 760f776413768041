"""Runs a model's passes over paged keys, with prefixes, sampling and scheduling. It knows no model library."""
