"""Searches among some of the rows."""
