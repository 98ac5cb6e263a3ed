"""Searches in which each query has its own group of rows."""
