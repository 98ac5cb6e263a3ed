"""The CPU and GPU backends, behind one protocol."""
