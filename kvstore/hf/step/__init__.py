"""One forward pass: planned once on the host, then run by the layers."""
