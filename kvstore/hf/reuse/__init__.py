"""Using keys again: for another prompt, or from a file."""
