"""Holds the launches that the GPU backend would make on each card to that card's limits."""
