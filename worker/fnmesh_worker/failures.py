"""Turns what NumPy and JAX raise into errors with TensorFlow's codes."""

import logging
import os

import jax
from grpc import StatusCode

from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_worker import devices
from fnmesh_worker.memory.budget import CLAIM

log = logging.getLogger(__name__)

# What the array libraries raise for operands of the wrong shape or value.
_BAD_OPERANDS = (ValueError, TypeError, IndexError, ArithmeticError)


def as_error(exception: Exception, op: str = "") -> Error:
    """Returns the error for the caller, or ends the process if the failure has left a GPU unusable."""
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, jax.errors.JaxRuntimeError) or "CUDA_ERROR" in str(exception):
        _end_if_a_gpu_is_broken(exception)
    if isinstance(exception, MemoryError) and (claim := CLAIM.get()) and claim.refusal:
        return claim.refusal
    text = f"{op}: {exception}" if op else str(exception)
    if _is_out_of_memory(exception):
        return exhausted(f"out of memory: {text}")
    if isinstance(exception, _BAD_OPERANDS):
        return invalid(text)
    return Error(StatusCode.INTERNAL, f"{type(exception).__name__}: {text}")


def _end_if_a_gpu_is_broken(cause: Exception) -> None:
    """Only a new process can use the GPU again, and the coordinator recovers as from any worker's death."""
    if (state := devices.find_broken_gpu()) is not None:
        log.error(
            "the worker ends, because a GPU fails at everything (%s) since this error: %s", state, cause
        )
        os._exit(1)


def _is_out_of_memory(exception: Exception) -> bool:
    text = str(exception)
    if isinstance(exception, jax.errors.JaxRuntimeError):
        # An error that surfaces after the dispatch, or within a CUDA library, comes wrapped in another.
        return "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower().replace("_", " ")
    return isinstance(exception, MemoryError) or text.startswith("RESOURCE_EXHAUSTED")
