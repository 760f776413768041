"""Which kernels a step goes to on a GPU, and how keys in host memory reach them."""
