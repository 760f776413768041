"""Where a patched model keeps its rows, and how a change to them is undone."""
