"""Metrics and distance matrices."""
