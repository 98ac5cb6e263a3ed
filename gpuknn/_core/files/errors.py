"""The ways in which a file can fail to hold a model."""

from __future__ import annotations


class CorruptedError(ValueError):
    """Something is not as `save` writes it. The message is a clause that says what."""


class UnreadableError(ValueError):
    """A file is truncated, foreign or newer. The message is what follows its name in a sentence."""
