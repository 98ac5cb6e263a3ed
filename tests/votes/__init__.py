"""Predictions from neighbours."""
