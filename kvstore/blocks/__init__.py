"""Blocks: who holds them, where they lie, and the steps that name them to the operators."""
