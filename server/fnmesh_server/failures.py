"""Turns any exception into the error that a client is told."""

import logging

from grpc import StatusCode

from fnmesh_protos.errors import Error, exhausted

log = logging.getLogger(__name__)


def as_error(exception: BaseException) -> Error:
    if isinstance(exception, Error):
        return exception.with_traceback(None)  # a traceback would keep the call's tensors alive in a cycle
    if isinstance(exception, MemoryError):
        return exhausted("the coordinator has no memory for the request; send or fetch less at once")
    log.error("a request failed unexpectedly", exc_info=exception)
    return Error(StatusCode.INTERNAL, f"{type(exception).__name__}: {exception}")
