"""What earlier requests have read, found by one chain of block hashes: running, in memory, or in a directory."""
