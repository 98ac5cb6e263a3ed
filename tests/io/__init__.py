"""Reading vectors from files."""
