"""Turns any exception into the error that a client is told."""

import logging

from grpc import StatusCode

from fnmesh_graph.building import node_frames
from fnmesh_graph.library import Library
from fnmesh_protos.errors import Error, exhausted

log = logging.getLogger(__name__)

_SOURCE_FRAMES = 5


def as_error(exception: BaseException) -> Error:
    if isinstance(exception, Error):
        return exception.with_traceback(None)  # a traceback would keep the call's tensors alive in a cycle
    if isinstance(exception, MemoryError):
        return exhausted("the coordinator has no memory for the request; send or fetch less at once")
    log.error("a request failed unexpectedly", exc_info=exception)
    return Error(StatusCode.INTERNAL, f"{type(exception).__name__}: {exception}")


def with_source(error: Error, library: Library) -> Error:
    """Adds the lines of the user's code that made the failing node, if they came with the function."""
    entry = library.entries.get(error.function or "")
    frames = node_frames(entry.debug_info, error.function or "", error.node or "") if entry else []
    lines = [f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.code}'.rstrip() for f in frames]
    error.source = error.source or "\n".join(lines[-_SOURCE_FRAMES:]) or None
    return error
