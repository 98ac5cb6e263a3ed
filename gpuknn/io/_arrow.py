"""Arrow's IPC files and streams. Feather is the former, and ``datasets`` saves the latter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

from ._common import BadFileError
from ._tables import TableRows

_FILE_START, _OLD_FEATHER_START = b"ARROW1", b"FEA1"


class ArrowRows(TableRows):
    """A group is a record batch. No table gives their sizes, so opening passes over them."""

    kind = "Arrow"

    def _open(self, file: BinaryIO) -> Any:
        start = file.read(len(_FILE_START))
        if start.startswith(_OLD_FEATHER_START):
            raise BadFileError("it is of Feather's version 1. Write it again as version 2")
        self._is_stream = start != _FILE_START
        with self._arrow.memory_map(file.name) as mapped:
            self._bytes = mapped.read_buffer()
        self._schema = self._reader([]).schema
        return self._schema

    def _group_sizes(self) -> Iterator[int]:
        return (len(batch) for batch in _batches(self._reader(self._fields()[:1]), 0))

    def _batches_from(self, group: int) -> Iterator[Any]:
        return map(_validated, _batches(self._reader(self._fields()), group))

    def _fields(self) -> list[int]:
        return sorted({self._schema.get_field_index(column.path[0]) for column in self._columns})

    def _reader(self, fields: list[int]) -> Any:
        """Return a reader of just these columns, or of all if there are none."""
        ipc = self._arrow.ipc
        options = ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (ipc.open_stream if self._is_stream else ipc.open_file)(self._bytes, options=options)


def _batches(reader: Any, first: int) -> Iterator[Any]:
    if hasattr(reader, "get_batch"):
        return map(reader.get_batch, range(first, reader.num_record_batches))
    return (batch for number, batch in enumerate(reader) if number >= first)


def _validated(batch: Any) -> Any:
    """Arrow's reader trusts a list's offsets, and damaged ones would lead outside the file."""
    batch.validate(full=True)
    return batch
