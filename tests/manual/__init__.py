"""The manual's snippets, and the examples."""
