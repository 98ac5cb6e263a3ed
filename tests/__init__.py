"""One suite for every backend, in the same subjects as the source."""
