"""Writes a state folder from the frames of a Backup RPC, which `fnmesh backup` passes to standard input."""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from google.protobuf import proto
from google.protobuf.message import DecodeError
from grpc import StatusCode

from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.v1.mesh_pb2 import BackupFrame
from fnmesh_storage.journal.base import FORMAT_VERSION, Append, Journal
from fnmesh_storage.journal.folder import FolderJournal

_BATCH_BYTES = 32 << 20


def write_backup(folder: Path, frames: Iterator[BackupFrame]) -> None:
    """Makes the folder appear whole, or not at all."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fnmesh-backup-") as temporary:
            draft = Path(temporary, "state")
            with contextlib.closing(FolderJournal(draft)) as journal:
                _fill(journal, frames)
            (draft / "reserve").unlink(missing_ok=True)
            _sync(draft)
            draft.rename(folder)
        _sync(folder.parent)
    except OSError as error:
        raise failed_precondition(
            f"cannot write {folder}: {error.strerror}; name a new folder, in one that you can write"
        ) from None


def _fill(journal: Journal, frames: Iterator[BackupFrame]) -> None:
    batch: list[tuple[str, list[bytes]]] = []
    size = 0
    for frame in frames:
        is_last = frame.HasField("summary")
        if is_last or (frame.key and size >= _BATCH_BYTES):
            journal.write([Append(*record) for record in batch])
            batch, size = [], 0
        if is_last:
            if frame.summary.format != FORMAT_VERSION:
                raise failed_precondition(
                    f"the mesh keeps state in format {frame.summary.format}, and this fnmesh in format "
                    f"{FORMAT_VERSION}; take the backup with the mesh's own version of fnmesh"
                )
            return
        if frame.key:
            batch.append((frame.key, []))
        batch[-1][1].append(data := frame.data)
        size += len(data)
    raise Error(StatusCode.ABORTED, "the backup was cut short, so nothing was written")


def _given_frames() -> Iterator[BackupFrame]:
    given = cast(io.BytesIO, sys.stdin.buffer)  # any buffered stream will do
    with contextlib.suppress(DecodeError, ValueError):  # the input has ended in the middle of one
        while (frame := proto.parse_length_prefixed(BackupFrame, given)) is not None:
            yield frame


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    try:
        write_backup(Path(sys.argv[1]), _given_frames())
    except Error as error:
        sys.exit(f"error ({error.code.name}): {error}")
