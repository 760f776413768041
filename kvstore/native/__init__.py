"""The operators, the storage formats and the back ends that run them."""
