"""The ops that run on the client even when it asks a task for them: its input pipelines, queues and files."""

import functools

from fnmesh_graph import signatures

_FAMILIES = ("Dataset", "Iterator", "Queue", "SeedGenerator", "MemoryCache", "IterationCounter")
_FILE_OPS = frozenset({
    "SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShardedFilename", "ReadFile", "WriteFile", "MatchingFiles",
})  # fmt: skip


@functools.lru_cache(4096)
def is_client_op(op: str) -> bool:
    return op in _FILE_OPS or (signatures.is_op(op) and any(family in op for family in _FAMILIES))
