"""The CPU as a device: the fallback for users, and the reference for the kernels."""
