"""Finds the shards in a folder, and their order."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ._formats import SUFFIXES, reader_of

_NOT_DATA = ".", "_"
"""How the names of markers, checksums and unfinished work begin, as Spark and Hadoop write them."""
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
"""What ``datasets`` leaves beside the shards after ``map`` or ``filter``."""


def list_shards(paths: list[str]) -> list[str]:
    """Return the absolute paths of some files, in their order, and of those in some folders."""
    shards = []
    for path in paths:
        if os.path.isdir(path):
            shards += _shards_in(path)
        elif reader_of(path) or not os.path.basename(path).startswith(_NOT_DATA):
            shards.append(path)
    if not shards:
        raise ValueError("The list of shards has no file to read.")
    return [os.path.join(os.getcwd(), path) for path in shards]


def _shards_in(folder: str) -> list[str]:
    shards = [path for path in _files_in(folder, ()) if reader_of(path)]
    if not shards:
        is_zarr = {"zarr.json", ".zarray"} & set(os.listdir(folder))
        raise ValueError(
            f"Cannot read {folder!r}: it has no file whose suffix is one of {SUFFIXES}."
            + (" Pass zarr.open(path) to an estimator instead." if is_zarr else "")
        )
    for path in shards:
        if reader_of(path) is not reader_of(shards[0]):
            raise ValueError(
                f"Cannot read {folder!r}: it has files of several formats, such as {shards[0]!r} "
                f"and {path!r}. Pass a list of those that are shards."
            )
    return shards


def _files_in(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        raise ValueError(f"Cannot read {folder!r}: it is a link to a folder that holds it.")
    for name in _names_in(folder):
        path = os.path.join(folder, name)
        yield from _files_in(path, (*above, real)) if os.path.isdir(path) else [path]


def _names_in(folder: str) -> list[str]:
    """A folder that ``datasets`` saved lists its shards, and may hold others as its cache."""
    names = sorted(os.listdir(folder), key=_natural_order)
    if "dataset_dict.json" in names:
        splits = [name for name in names if os.path.isfile(Path(folder, name, "state.json"))]
        if len(splits) > 1:
            raise ValueError(
                f"Cannot read {folder!r}: it holds the splits {splits}. Pass the folder of one, "
                "or a list of those folders."
            )
    if {"state.json", "dataset_info.json"} <= set(names):
        path = Path(folder, "state.json")
        try:
            files = json.loads(path.read_bytes())["_data_files"]
            return [os.path.basename(file["filename"]) for file in files]
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"Cannot read {str(path)!r}: it does not list the shards.") from None
    return [name for name in names if not (name.startswith(_NOT_DATA) or _CACHE.fullmatch(name))]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Runs of digits compare as numbers. They are at the odd places of any name's parts."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
