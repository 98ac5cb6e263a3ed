"""Users' rows: how they are checked, where they stay, and in what batches they are read."""
