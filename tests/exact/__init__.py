"""Exact search: the k nearest rows and those within a radius."""
