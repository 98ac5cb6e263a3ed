"""Files and pickles of any model that has a schema. doc/files.md describes the format."""

from .format1 import answer_to_old_names
from .models import SaveMixin, StrPath, load, publish

__all__ = ["SaveMixin", "StrPath", "answer_to_old_names", "load", "publish"]
