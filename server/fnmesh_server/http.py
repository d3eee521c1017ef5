"""What the HTTP servers of the coordinator and of the front ends share."""

import logging

from aiohttp.http import HttpProcessingError


def is_our_fault(record: logging.LogRecord) -> bool:
    """Filters aiohttp's log, or any stranger's malformed request would write a traceback to it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
