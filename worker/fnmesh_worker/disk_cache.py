"""Keeps compiled code on disk between restarts.

JAX makes the keys and the bytes. The files are ours, because its own store writes in place, never replaces a
damaged entry, and trusts any folder, although an entry is code that will run.
"""

import contextlib
import hashlib
import logging
import os
import platform
import secrets
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from fnmesh_protos import machine
from fnmesh_worker import jax_internals

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
MAX_ENTRIES = 4096
_SUFFIX = ".xla"
_DIGEST_BYTES = 32
# The folder is looked over each time a worker has written this fraction of a limit.
_TRIM_EVERY = 1 / 64
# The lines of /proc/cpuinfo, on x86 and on ARM, that say what code the processor can run.
_CPU_FACTS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


class _Hits(threading.local):
    count = 0


# How many of this thread's compilations the cache has answered.
HITS = _Hits()


class DiskCache:
    """A folder of compiled code.

    Each entry is a file of a digest and the bytes. It appears whole, so nothing needs a lock.
    """

    def __init__(self, folder: Path, machine: str) -> None:
        """Raises OSError if the folder cannot be made, or cannot be trusted."""
        self._path = folder
        self._machine = machine
        self._written = 1.0  # since the last trim, as a fraction of the limits
        with self._folder():
            pass

    def get(self, key: str) -> bytes | None:
        name = self._name(key)
        with contextlib.suppress(OSError), self._folder() as folder:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=folder), "rb") as file:
                _require_private(file.fileno())
                digest, value = file.read(_DIGEST_BYTES), file.read()
                with contextlib.suppress(OSError):  # the disk may be read-only
                    os.utime(file.fileno())
            if digest == _digest(name, value):
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        """Does nothing if the disk refuses, as the code can always be compiled again."""
        if len(value) > MAX_BYTES // 2:
            return
        name, draft = self._name(key), f"draft-{secrets.token_hex(8)}{_SUFFIX}"
        with contextlib.suppress(OSError), self._folder() as folder:
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    file.writelines([_digest(name, value), value])
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)
                raise
            self._written += max(len(value) / MAX_BYTES, 1 / MAX_ENTRIES)
            if self._written >= _TRIM_EVERY:
                self._written = 0
                _trim(folder)

    def _name(self, key: str) -> str:
        return hashlib.sha256(f"{self._machine}\n{key}".encode()).hexdigest() + _SUFFIX

    @contextlib.contextmanager
    def _folder(self) -> Iterator[int]:
        """Opens it for each use, so that it may be deleted at any time, but not swapped for another's."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _require_private(folder)
            yield folder
        finally:
            os.close(folder)


def _require_private(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")


def _digest(name: str, value: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(value)
    return digest.digest()


def _trim(folder: int) -> None:
    """Drops the least recently used entries, and in time the drafts of workers that were killed."""
    entries = []
    for name in os.listdir(folder):
        if name.endswith(_SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # another worker is trimming too
                status = os.stat(name, dir_fd=folder)
                entries.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for count, (_, size, name) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


def describe_machine() -> str:
    """Returns what XLA fits its code to: the processor, and the number of cores that it divides the work
    among.
    """
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = sorted({line for line in lines if line.startswith(_CPU_FACTS)})
    return "\n".join([platform.machine(), str(machine.cores()), *facts])


def _default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():
        home = Path(os.path.expanduser("~"))
        if not (home.is_absolute() and home.is_dir()):
            raise FileNotFoundError("the user has no home")
        base = home / ".cache"
    return base / "fnmesh" / "compiled"


def enable(folder: str | None) -> None:
    """Takes the setting `compile_cache`. A folder that cannot be used leaves the worker without a cache."""
    jax.config.update("jax_enable_compilation_cache", False)  # whatever the environment says
    if folder == "":
        return
    try:
        path = _default_folder() if folder is None else Path(folder).absolute()
        cache = DiskCache(path, describe_machine())
    except OSError as error:
        log.log(
            logging.INFO if folder is None else logging.WARNING,
            "compiled code is not kept in %s: %s; give --compile-cache a private folder",
            folder or "the user's cache folder",
            error,
        )
        return
    if not jax_internals.use_as_compilation_cache(cache):
        return
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # These would be files of XLA's own, unbounded and unchecked.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.monitoring.register_event_listener(_note_hit)


def _note_hit(event: str, **details: str | int) -> None:
    HITS.count += event == "/jax/compilation_cache/cache_hits"
