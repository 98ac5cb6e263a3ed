"""The CPU and the GPUs: their memory, and how an operation reaches them."""
