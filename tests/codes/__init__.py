"""Training quantisers, and indexes that keep only codes."""
