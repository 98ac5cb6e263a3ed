"""A GPU as a device: its memory, its streams and the extension that holds the kernels."""
