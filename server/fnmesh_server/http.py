"""What the HTTP servers of the coordinator and of the front ends share."""

import base64
import contextlib
import logging

from aiohttp.http import HttpProcessingError


def token_in(authorization: str) -> bytes:
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.encode(errors="replace") if scheme.lower() == "bearer" else b""


def is_our_fault(record: logging.LogRecord) -> bool:
    """Filters aiohttp's log, or any stranger's malformed request would write a traceback to it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
