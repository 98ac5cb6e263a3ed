"""A folder of shards: a model file for each, and a manifest that lists them.

A file's name holds its place and its checksum, so a save never changes a file that the manifest
names. Replacing the manifest is the one step that switches from the old index to the new.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import locket

from .. import __version__
from .._core.files import load
from .._core.files.atomic import replacing
from ._arrays import check_unchanged
from ._cluster import Residents
from ._numbering import Spans
from ._shard import Shard

_FORMAT = 2
_MANIFEST = "manifest.json"
_LOCK = ".saving"
_SHARD_NAME = re.compile(r"shard-\d{5,}-[0-9a-f]{16}\.gpuknn")
_SHARED = "The client and all the workers must see the folder at the same path."


class Manifest(NamedTuple):
    sizes: list[int]
    """Each shard's number of live rows."""
    digests: list[str]
    """The SHA-256 of each shard's file."""
    feature_names: list[str] | None
    spans: Spans | None
    """Which shard has each row number. In format 1 each has one span, and they follow in order."""

    def names(self) -> list[str]:
        return [_name(place, digest) for place, digest in enumerate(self.digests)]


def _name(place: int, digest: str) -> str:
    return f"shard-{place:05}-{digest[:16]}.gpuknn"


def _digest_of_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_of(manifest: Manifest) -> str:
    return hashlib.sha256(
        json.dumps(manifest[:-1] if manifest.spans is None else manifest).encode()
    ).hexdigest()


def save_shards(
    folder: str,
    shards: Residents,
    sizes: list[int],
    spans: Spans,
    sources: Sequence[int | str],
    feature_names: list[str] | None,
    parameters: dict[str, Any],
) -> None:
    """Have the workers write their shards, then write the manifest, then delete the old shards."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, _MANIFEST)
    if os.path.lexists(path):
        try:
            read_manifest(folder)
        except ValueError as error:
            raise ValueError(f"{error} Remove it, or save to another folder.") from None
    with _alone_in(folder):
        try:
            places = range(len(sizes))
            digests = shards.call(
                _save_shard, places, sources, folder=folder, parameters=parameters
            )
            manifest = Manifest(sizes, digests, feature_names, spans)
            _check_present(folder, manifest)
            header = {"format": _FORMAT, "version": __version__, "sha256": _digest_of(manifest)}
            with replacing(path) as file:
                file.write(json.dumps(header | manifest._asdict(), indent=1).encode())
        finally:
            _sweep(folder)


@contextmanager
def _alone_in(folder: str) -> Iterator[None]:
    """Wait for other saves, in any process, since each sweeps away the shards of the others."""
    path = os.path.join(folder, _LOCK)
    while True:
        with open(path, "ab") as file, locket.lock_file(path):
            # The last holder deletes the file, and a lock on a deleted one keeps nobody out.
            try:
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    os.unlink(path)
            return


def _save_shard(
    shard: Shard, place: int, source: int | str, folder: str, parameters: dict[str, Any]
) -> str:
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"A worker has no folder {folder!r}. {_SHARED}")
    check_unchanged(shard.source, source)
    model = shard.model(parameters)
    draft = os.path.join(folder, _name(place, secrets.token_hex(8)))
    model.save(draft)
    digest = _digest_of_file(draft)
    os.replace(draft, os.path.join(folder, _name(place, digest)))
    return digest


def _sweep(folder: str) -> None:
    """Delete the shards that the manifest does not list: those of an older or a failed save."""
    with suppress(OSError, ValueError):
        has_manifest = os.path.lexists(os.path.join(folder, _MANIFEST))
        listed = set(read_manifest(folder).names()) if has_manifest else set()
        for name in set(os.listdir(folder)) - listed:
            if _SHARD_NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))


def read_manifest(folder: str) -> Manifest:
    path = os.path.join(folder, _MANIFEST)
    try:
        with open(path, "rb") as file:
            text = file.read()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{folder!r} has no {_MANIFEST}: no ShardedIndex was saved there, or its save did not "
            "finish."
        ) from None
    corrupted = ValueError(f"{path!r} is corrupted, or is not the manifest of a ShardedIndex.")
    try:
        fields = json.loads(text)
        is_newer = fields["format"] > _FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        raise corrupted from None
    if is_newer:
        raise ValueError(
            f"{path!r} was saved in format {fields['format']} by a newer gpuknn; this version "
            f"({__version__}) reads formats up to {_FORMAT}."
        )
    manifest = Manifest(*map(fields.get, Manifest._fields))
    if fields.get("sha256") != _digest_of(manifest):
        raise corrupted
    return manifest


def _check_present(folder: str, manifest: Manifest) -> None:
    for place, name in enumerate(manifest.names()):
        if not os.path.isfile(path := os.path.join(folder, name)):
            raise _missing(place, path)


def _missing(place: int, path: str) -> FileNotFoundError:
    return FileNotFoundError(f"Shard {place} is missing: there is no {path!r}. {_SHARED}")


def load_shard(folder: str, place: int, digest: str, device: str | None) -> Shard:
    path = os.path.join(folder, _name(place, digest))
    if not os.path.isfile(path):
        raise _missing(place, path)
    if _digest_of_file(path) != digest:
        raise ValueError(
            f"Shard {place} does not match its checksum in {_MANIFEST}: {path!r} is corrupted, or "
            "has been swapped for another file."
        )
    return Shard(load(path, device=device), digest)
