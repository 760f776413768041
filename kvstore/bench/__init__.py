"""What `kvstore bench` runs, and the repository's benchmarks build on. None of it is public."""
