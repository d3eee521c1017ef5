"""Turns what NumPy and JAX raise into errors with TensorFlow's codes."""

from grpc import StatusCode

from fnmesh_protos.errors import Error, exhausted, invalid

# What the array libraries raise for operands of the wrong shape or value.
_BAD_OPERANDS = (ValueError, TypeError, IndexError, ArithmeticError)


def as_error(exception: Exception, op: str = "") -> Error:
    if isinstance(exception, Error):
        return exception
    text = f"{op}: {exception}" if op else str(exception)
    if isinstance(exception, MemoryError) or str(exception).startswith("RESOURCE_EXHAUSTED"):
        return exhausted(f"out of memory: {text}")
    if isinstance(exception, _BAD_OPERANDS):
        return invalid(text)
    return Error(StatusCode.INTERNAL, f"{type(exception).__name__}: {text}")
