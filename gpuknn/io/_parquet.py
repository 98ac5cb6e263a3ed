"""Parquet files, as collections of embeddings often are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

from ._common import import_optional
from ._tables import TableRows

_BATCH_ROWS = 4096
_BUFFER_BYTES = 1 << 20


class ParquetRows(TableRows):
    """A group is a row group."""

    kind = "Parquet"

    def _open(self, file: BinaryIO) -> Any:
        self._table = import_optional("pyarrow.parquet", self.kind).ParquetFile(
            self._arrow.OSFile(file.name), buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        return self._table.schema_arrow

    def _group_sizes(self) -> Iterator[int]:
        metadata = self._table.metadata
        return (metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))

    def _batches_from(self, group: int) -> Iterator[Any]:
        table, names = self._table, list(dict.fromkeys(column.name for column in self._columns))
        return (  # A batch would otherwise run on into the next row group.
            batch
            for each in range(group, table.num_row_groups)
            for batch in table.iter_batches(_BATCH_ROWS, [each], names, use_threads=False)
        )
