"""Recognizes an RPC that a reverse proxy has cut off, and explains it to the user."""

import re
from typing import Any

import grpc

from fnmesh_protos.errors import Error, unavailable

# What a stream may safely carry through a proxy that limits requests. It is half of nginx's default limit.
SAFE_STREAM_BYTES = 1 << 19

# A proxy answers "too large" or "timed out" if the response has not begun, and resets the stream if it has.
_CUT = re.compile(r"status: (408|413|504)\b|RST_STREAM with error code [012]\b")


def is_cut(failure: Any) -> bool:
    """Returns whether an RPC ended in one of the ways in which a proxy enforces its limits."""
    if failure is None:
        return False
    if _CUT.search(failure.details() or ""):
        return True
    # If `grpc.aio` was writing at that moment, it hides the reset. Only a proxy adds this header.
    return failure.code() is grpc.StatusCode.INTERNAL and any(
        name == "server" for name, _ in failure.initial_metadata() or ()
    )


def cut_error(address: str, failure: Any, size: int) -> Error:
    """Returns the error for a request that a proxy cut off, of which `size` bytes were to be sent."""
    details = failure.details() or ""
    if "status: 413" in details or (size > SAFE_STREAM_BYTES and "status: 504" not in details):
        cause = f"it probably limits the size of a request, and this one has at least {size:,} bytes"
        cure = "set `client_max_body_size 0`"
    else:
        cause = "it probably limits how long a request may take, unless it has lost the coordinator"
        cure = "raise `grpc_read_timeout` and `client_body_timeout`"
    return unavailable(
        f"a proxy at {address} cut off the request, which may or may not have taken effect: {cause}; "
        f"lift that limit (in nginx, {cure}), as docs/deploy.md shows"
    )
