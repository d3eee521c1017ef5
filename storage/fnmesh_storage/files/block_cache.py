"""A cache in memory for blocks of remote files, by TensorFlow's rules.

fsspec's caches each serve one open file and know nothing of age, so they cannot keep a shared limit.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from grpc import StatusCode

from fnmesh_protos.errors import Error, invalid
from fnmesh_storage.files.base import File

# Takes an offset and a size, and returns fewer bytes only at the end of the file.
Fetch: TypeAlias = Callable[[int, int], bytes | memoryview]

_PRUNE_SECONDS = 1.0


@dataclass(eq=False)
class _Block:
    name: str
    offset: int
    content: bytes | memoryview | None = None
    fetched_at: float = 0.0
    fetching: threading.Lock = field(default_factory=threading.Lock)


class BlockCache:
    """A cache of blocks of remote files, which threads may share.

    `max_staleness` is in seconds, and 0 keeps blocks for good.
    """

    def __init__(
        self,
        block_size: int = 8 << 20,
        max_bytes: int = 64 << 20,
        max_staleness: float = 60.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if min(block_size, max_bytes, max_staleness) < 0:
            raise invalid("the block cache has a negative setting; use 0 to turn a limit or the cache off")
        self.block_size = block_size
        self.max_bytes = max_bytes
        self.max_staleness = max_staleness
        self.bytes_held = 0
        self._clock = clock
        self._lock = threading.Lock()
        self._files: dict[str, dict[int, _Block]] = {}
        self._signatures: dict[str, Hashable] = {}
        # The blocks that have content, least recently used first.
        self._held: OrderedDict[_Block, int] = OrderedDict()
        self._pruner: threading.Timer | None = None

    def read(self, name: str, offset: int, size: int, fetch: Fetch) -> bytes | memoryview:
        """Reads up to `size` bytes. Only an offset at or past the end of the file is an error."""
        if not size:
            return b""
        if not self.block_size or size > self.max_bytes:
            return fetch(offset, size)
        pieces = []
        for start in range(offset - offset % self.block_size, offset + size, self.block_size):
            content = self._content(name, start, fetch)
            if offset >= start + len(content):
                raise Error(StatusCode.OUT_OF_RANGE, f"{name} ends before byte {offset}; read less far")
            pieces.append(memoryview(content)[max(offset - start, 0) : offset + size - start])
            if len(content) < self.block_size:
                break
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def validate(self, name: str, signature: Hashable) -> bool:
        """Notes a file's signature. If it differs from the last, drops the file and returns False."""
        with self._lock:
            unchanged = self._signatures.get(name, signature) == signature
            self._signatures[name] = signature
            if not unchanged:
                self._drop(name)
        return unchanged

    def forget(self, name: str) -> None:
        with self._lock:
            self._drop(name)

    def prune(self) -> None:
        """Drops each file that has a stale block. A timer calls this while anything is held."""
        with self._lock:
            for name in {block.name for block in self._held if self._is_stale(block)}:
                self._drop(name)

    def _content(self, name: str, offset: int, fetch: Fetch) -> bytes | memoryview:
        with self._lock:
            block = self._files.get(name, {}).get(offset)
            if block and self._is_stale(block):
                self._drop(name)
            block = self._files.setdefault(name, {}).setdefault(offset, _Block(name, offset))
        # Readers of one block queue here. If the first fails, the next finds no content and tries again.
        with block.fetching:
            content = fetch(offset, self.block_size) if block.content is None else block.content
            with self._lock:
                if block.content is None:
                    block.content, block.fetched_at = content, self._clock()
                # It may have been dropped meanwhile, and must then stay out.
                if self._files.get(name, {}).get(offset) is block:
                    self._hold(block, len(content))
        return content

    def _hold(self, block: _Block, size: int) -> None:
        siblings = self._files[block.name].values()
        if size < self.block_size and any(b.offset > block.offset and b.content for b in siblings):
            self._drop(block.name)
            raise Error(StatusCode.INTERNAL, f"{block.name} shrank while it was being read; try again")
        if not size:
            self._remove(block)
            return
        self.bytes_held += size - self._held.pop(block, 0)
        self._held[block] = size
        while self.bytes_held > self.max_bytes:
            self._remove(next(iter(self._held)))
        self._schedule_pruning()

    def _is_stale(self, block: _Block) -> bool:
        return block.content is not None and 0 < self.max_staleness < self._clock() - block.fetched_at

    def _drop(self, name: str) -> None:
        for block in list(self._files.get(name, {}).values()):
            self._remove(block)

    def _remove(self, block: _Block) -> None:
        self.bytes_held -= self._held.pop(block, 0)
        del self._files[block.name][block.offset]
        if not self._files[block.name]:
            del self._files[block.name]

    def _schedule_pruning(self) -> None:
        if self.max_staleness and self._held and self._pruner is None:
            self._pruner = threading.Timer(_PRUNE_SECONDS, self._prune_on_time)
            self._pruner.daemon = True
            self._pruner.start()

    def _prune_on_time(self) -> None:
        self.prune()
        with self._lock:
            self._pruner = None
            self._schedule_pruning()


class CachedFile(File):
    def __init__(self, file: File, cache: BlockCache, name: str) -> None:
        super().__init__(file.label, file.size, file.signature)
        self._file = file
        self._cache = cache
        self._name = name
        cache.validate(name, file.signature)

    def fetch(self, offset: int, buffer: memoryview) -> int:
        content = self._cache.read(self._name, offset, len(buffer), self._fetch_block)
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._file.close()

    def _fetch_block(self, offset: int, size: int) -> memoryview:
        block = memoryview(bytearray(min(size, self.size - offset)))
        return block[: self._file.fetch(offset, block)]
